// What comes before and after the delta rule, each in one pass over memory.

static inline float sigmoid(float x) { return 1 / (1 + exponential(-x)); }
static inline float silu_slope(float x, float sigmoid) { return sigmoid * (1 + x * (1 - sigmoid)); }

// Calls `work(first, end, sums)` for parts of the positions, and adds up their `sums` in `total`. The parts
// do not depend on the threads, so neither does the total.
template <class Work>
static void sum_in_parts(Size positions, Size size, float* total, Work work) {
    const Size parts = least(64, (positions + 63) / 64), stride = filled(size, 16);  // no shared cache line
    Buffer<float> sums(parts * stride);
    EACH for (Size part = 0; part < parts; part++)
        work(part * positions / parts, (part + 1) * positions / parts, sums + part * stride);
    memset(total, 0, size * sizeof(float));
    for (Size part = 0; part < parts; part++)
        SIMD for (Size i = 0; i < size; i++) total[i] += sums[part * stride + i];
}

// x is [positions, channels], with the rows end to end. `taps` are [size, channels], the first for the
// position itself. `places` count from the start of each row or document, before which nothing is seen.
struct Convolution {
    Size channels, size;
    const T* x;
    const float* taps;
    const int64_t* places;

    Size reach(Size position) const { return least(size - 1, places[position]); }

    void at(Size position, float* sums) const {
        const T* own = x + position * channels;
        SIMD for (Size c = 0; c < channels; c++) sums[c] = wide(own[c]) * taps[c];
        for (Size back = 1; back <= reach(position); back++)
            SIMD for (Size c = 0; c < channels; c++) sums[c] +=
                wide(own[c - back * channels]) * taps[back * channels + c];
    }
};

// The convolution and SiLU. Then each `head` channels are scaled to `length`, unless `head` is 0.
KERNEL activated_convolution(Size positions, Size channels, Size size, Size head, float length, float eps,
                             const T* x, const float* taps, const int64_t* places, T* y) {
    const Convolution convolution{channels, size, x, taps, places};
    const Size group = head ? head : channels;
#pragma omp parallel
    {
        Buffer<float> buffer(channels);
        float* u = buffer;
#pragma omp for schedule(static)
        for (Size position = 0; position < positions; position++) {
            convolution.at(position, u);
            SIMD for (Size c = 0; c < channels; c++) u[c] *= sigmoid(u[c]);
            for (Size at = 0; at < channels; at += group) {
                const float scale = head ? length / __builtin_sqrtf(dot(head, u + at, u + at) + eps) : 1;
                SIMD for (Size c = at; c < at + group; c++) y[position * channels + c] = narrow(u[c] * scale);
            }
        }
    }
}

// Those of the positions from `first` to `end`. Each waits for the later sums that reach back to it.
static void add_convolution_gradients(const Convolution convolution, Size positions, Size first, Size end,
                                      Size head, float length, float eps, const T* dy, T* dx, float* d_taps) {
    const Size channels = convolution.channels, size = convolution.size;
    Buffer<float> buffer((size + 3) * channels);
    float *u = buffer, *slopes = u + channels, *by_x = slopes + channels;
    float* ring = by_x + channels;  // the gradients by the last `size` positions' sums
    for (Size position = first, next = first; position < end; position++) {
        for (; next < least(positions, position + size); next++) {
            float* by_sum = ring + next % size * channels;
            convolution.at(next, u);
            SIMD for (Size c = 0; c < channels; c++) {
                const float open = sigmoid(u[c]);
                slopes[c] = silu_slope(u[c], open);
                u[c] *= open;
                by_sum[c] = wide(dy[next * channels + c]);
            }
            for (Size at = 0; head && at < channels; at += head) {
                const float inverse = 1 / (dot(head, u + at, u + at) + eps);
                const float along = dot(head, u + at, by_sum + at) * inverse;  // only changes the length
                const float scale = length * __builtin_sqrtf(inverse);
                SIMD for (Size c = at; c < at + head; c++) by_sum[c] = (by_sum[c] - u[c] * along) * scale;
            }
            SIMD for (Size c = 0; c < channels; c++) by_sum[c] *= slopes[c];
        }
        const T* own = convolution.x + position * channels;
        memset(by_x, 0, channels * sizeof(float));
        for (Size later = position; later < next && later - position <= convolution.reach(later); later++) {
            const float* by_sum = ring + later % size * channels;
            const Size tap = (later - position) * channels;
            SIMD for (Size c = 0; c < channels; c++) {
                by_x[c] += by_sum[c] * convolution.taps[tap + c];
                d_taps[tap + c] += by_sum[c] * wide(own[c]);
            }
        }
        SIMD for (Size c = 0; c < channels; c++) dx[position * channels + c] = narrow(by_x[c]);
    }
}

KERNEL activated_convolution_backward(Size positions, Size channels, Size size, Size head, float length,
                                      float eps, const T* x, const float* taps, const int64_t* places,
                                      const T* dy, T* dx, float* d_taps) {
    const Convolution convolution{channels, size, x, taps, places};
    sum_in_parts(positions, size * channels, d_taps, [=](Size first, Size end, float* sums) {
        add_convolution_gradients(convolution, positions, first, end, head, length, eps, dy, dx, sums);
    });
}

// Fills `normed`, and returns the factor.
static inline float normalise(Size width, float eps, const T* x, float* normed) {
    SIMD for (Size i = 0; i < width; i++) normed[i] = wide(x[i]);
    const float scale = 1 / __builtin_sqrtf(dot(width, normed, normed) / width + eps);
    SIMD for (Size i = 0; i < width; i++) normed[i] *= scale;
    return scale;
}

// RMSNorm of x, times SiLU of the gate.
KERNEL gated_norm(Size rows, Size width, float eps, const T* x, const T* gate, const float* gain, T* y) {
#pragma omp parallel
    {
        Buffer<float> buffer(width);
        float* normed = buffer;
#pragma omp for schedule(static)
        for (Size at = 0; at < rows * width; at += width) {
            normalise(width, eps, x + at, normed);
            SIMD for (Size i = 0; i < width; i++) {
                const float z = wide(gate[at + i]);
                y[at + i] = narrow(normed[i] * gain[i] * z * sigmoid(z));
            }
        }
    }
}

// Not within the lambda below, where g++ leaves the exponential's loop unvectorised.
static void add_gated_norm_gradients(Size rows, Size width, float eps, const T* x, const T* gate,
                                     const float* gain, const T* dy, T* dx, T* d_gate, float* d_gain) {
    Buffer<float> buffer(2 * width);
    float *normed = buffer, *by_normed = normed + width;
    for (Size at = 0; at < rows * width; at += width) {
        const float scale = normalise(width, eps, x + at, normed);
        SIMD for (Size i = 0; i < width; i++) {
            const float z = wide(gate[at + i]), open = sigmoid(z), outer = wide(dy[at + i]);
            d_gate[at + i] = narrow(outer * normed[i] * gain[i] * silu_slope(z, open));
            d_gain[i] += outer * z * open * normed[i];
            by_normed[i] = outer * z * open * gain[i];
        }
        const float along = dot(width, by_normed, normed) / width;  // only changes the length
        SIMD for (Size i = 0; i < width; i++) dx[at + i] = narrow((by_normed[i] - normed[i] * along) * scale);
    }
}

KERNEL gated_norm_backward(Size rows, Size width, float eps, const T* x, const T* gate, const float* gain,
                           const T* dy, T* dx, T* d_gate, float* d_gain) {
    sum_in_parts(rows, width, d_gain, [=](Size first, Size end, float* sums) {
        const Size at = first * width;
        add_gated_norm_gradients(end - first, width, eps, x + at, gate + at, gain, dy + at, dx + at,
                                 d_gate + at, sums);
    });
}
