// What comes before and after the delta rule, each in one pass over memory.

static inline float sigmoid(float x) { return 1 / (1 + exponential(-x)); }
static inline float silu_slope(float x, float sigmoid) { return sigmoid * (1 + x * (1 - sigmoid)); }

// Calls `work(first, end, sums)` for parts of the positions, and adds up their `sums` in `total`. The parts do
// not depend on the threads, so neither does the total.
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

// x is [positions, channels], with the rows end to end. `taps` are [size, channels], and the first is for the
// position itself. `places` count from the start of each row or document, before which a position sees nothing.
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

KERNEL activated_convolution_backward(Size positions, Size channels, Size size, Size head, float length,
                                      float eps, const T* x, const float* taps, const int64_t* places,
                                      const T* dy, T* dx, float* d_taps) {
    const Convolution convolution{channels, size, x, taps, places};
    sum_in_parts(positions, size * channels, d_taps, [=](Size first, Size end, float* by_taps) {
        Buffer<float> buffer((size + 3) * channels);
        float *u = buffer, *slopes = u + channels, *by_x = slopes + channels;
        float* ring = by_x + channels;  // the gradients by the last `size` positions' sums
        for (Size position = least(positions, end + size - 1) - 1; position >= first; position--) {
            float* by_sum = ring + position % size * channels;
            convolution.at(position, u);
            SIMD for (Size c = 0; c < channels; c++) {
                const float open = sigmoid(u[c]);
                slopes[c] = silu_slope(u[c], open);
                u[c] *= open;
                by_sum[c] = wide(dy[position * channels + c]);
            }
            for (Size at = 0; head && at < channels; at += head) {
                const float inverse = 1 / (dot(head, u + at, u + at) + eps);
                const float along = dot(head, u + at, by_sum + at) * inverse;  // only changes the length
                const float scale = length * __builtin_sqrtf(inverse);
                SIMD for (Size c = at; c < at + head; c++) by_sum[c] = (by_sum[c] - u[c] * along) * scale;
            }
            SIMD for (Size c = 0; c < channels; c++) {
                by_sum[c] *= slopes[c];
                by_x[c] = 0;
            }
            if (position >= end) continue;  // the next part's, which reaches back into this one
            const T* own = x + position * channels;
            for (Size ahead = 0; ahead < least(size, positions - position); ahead++) {
                if (convolution.reach(position + ahead) < ahead) break;
                const float* by_later = ring + (position + ahead) % size * channels;
                SIMD for (Size c = 0; c < channels; c++) {
                    by_x[c] += by_later[c] * taps[ahead * channels + c];
                    by_taps[ahead * channels + c] += by_later[c] * wide(own[c]);
                }
            }
            SIMD for (Size c = 0; c < channels; c++) dx[position * channels + c] = narrow(by_x[c]);
        }
    });
}

static inline float inverse_rms(Size width, float eps, const T* x) {
    float squares = 0;
#pragma omp simd reduction(+ : squares)
    for (Size i = 0; i < width; i++) squares += wide(x[i]) * wide(x[i]);
    return 1 / __builtin_sqrtf(squares / width + eps);
}

// RMSNorm of x, times SiLU of the gate.
KERNEL gated_norm(Size rows, Size width, float eps, const T* x, const T* gate, const float* gain, T* y) {
    EACH for (Size row = 0; row < rows; row++) {
        const Size at = row * width;
        const float scale = inverse_rms(width, eps, x + at);
        SIMD for (Size i = 0; i < width; i++) {
            const float z = wide(gate[at + i]);
            y[at + i] = narrow(wide(x[at + i]) * scale * gain[i] * z * sigmoid(z));
        }
    }
}

KERNEL gated_norm_backward(Size rows, Size width, float eps, const T* x, const T* gate, const float* gain,
                           const T* dy, T* dx, T* d_gate, float* d_gain) {
    sum_in_parts(rows, width, d_gain, [=](Size first, Size end, float* by_gain) {
        Buffer<float> buffer(width);
        float* by_normed = buffer;
        for (Size at = first * width; at < end * width; at += width) {
            const float scale = inverse_rms(width, eps, x + at);
            float along = 0;  // the part of the gradient that only changes the length
#pragma omp simd reduction(+ : along)
            for (Size i = 0; i < width; i++) {
                const float z = wide(gate[at + i]), open = sigmoid(z), normed = wide(x[at + i]) * scale;
                const float outer = wide(dy[at + i]), by_gained = outer * z * open;
                d_gate[at + i] = narrow(outer * normed * gain[i] * silu_slope(z, open));
                by_gain[i] += by_gained * normed;
                by_normed[i] = by_gained * gain[i];
                along += by_normed[i] * normed;
            }
            along *= scale / width;
            SIMD for (Size i = 0; i < width; i++) dx[at + i] =
                narrow((by_normed[i] - wide(x[at + i]) * along) * scale);
        }
    });
}
