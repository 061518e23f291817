// Each kernel makes one pass over memory, where torch's operators make three to eight.

KERNEL rms_norm(Size rows, Size width, float eps, const float* x, const float* gain, T* y, float* scales) {
    EACH for (Size row = 0; row < rows; row++) {
        const Size at = row * width;
        float squares = 0;
#pragma omp simd reduction(+ : squares)
        for (Size i = 0; i < width; i++) squares += x[at + i] * x[at + i];
        const float scale = scales[row] = 1 / __builtin_sqrtf(squares / width + eps);
        SIMD for (Size i = 0; i < width; i++) y[at + i] = narrow(x[at + i] * scale * gain[i]);
    }
}

// Each part of the rows adds to its own row of `d_gains`, so the sum does not depend on the threads.
KERNEL rms_norm_backward(Size rows, Size width, Size parts, const T* dy, const float* x, const float* gain,
                         const float* scales, float* dx, float* d_gains) {
    EACH for (Size part = 0; part < parts; part++) for (Size row = part * rows / parts;
                                                        row < (part + 1) * rows / parts; row++) {
        const Size at = row * width;
        const float scale = scales[row];
        float along = 0;  // the part of the gradient that only changes the length
#pragma omp simd reduction(+ : along)
        for (Size i = 0; i < width; i++) {
            const float product = wide(dy[at + i]) * x[at + i] * scale;
            d_gains[part * width + i] += product;
            along += product * gain[i];
        }
        along *= scale / width;
        SIMD for (Size i = 0; i < width; i++) dx[at + i] =
            (wide(dy[at + i]) * gain[i] - x[at + i] * along) * scale;
    }
}

// The angles repeat after `period` positions. The first half of `sin` is negated.
KERNEL rotate(Size positions, Size period, Size heads, Size size, float direction, const T* x,
              const float* cos, const float* sin, T* y) {
    const Size half = size / 2;
    EACH for (Size position = 0; position < positions; position++) for (Size head = 0; head < heads; head++) {
        const Size at = (position * heads + head) * size, angles = position % period * size + half;
        SIMD for (Size i = 0; i < half; i++) {
            const float a = wide(x[at + i]), b = wide(x[at + half + i]);
            const float c = cos[angles + i], s = sin[angles + i] * direction;
            y[at + i] = narrow(a * c - b * s);
            y[at + half + i] = narrow(b * c + a * s);
        }
    }
}

KERNEL swiglu(Size count, const T* gate, const T* up, T* y) {
#pragma omp parallel for simd
    for (Size i = 0; i < count; i++)
        y[i] = narrow(wide(gate[i]) * wide(up[i]) / (1 + exponential(-wide(gate[i]))));
}

KERNEL swiglu_backward(Size count, const T* dy, const T* gate, const T* up, T* d_gate, T* d_up) {
#pragma omp parallel for simd
    for (Size i = 0; i < count; i++) {
        const float g = wide(gate[i]), sigmoid = 1 / (1 + exponential(-g)), outer = wide(dy[i]) * sigmoid;
        d_gate[i] = narrow(outer * wide(up[i]) * (1 + g * (1 - sigmoid)));
        d_up[i] = narrow(outer * g);
    }
}

// The logits become the gradient of their row's loss.
KERNEL cross_entropy(Size rows, Size vocabulary, T* logits, const int64_t* targets, float* losses) {
#pragma omp parallel
    {
        float* odds = new float[vocabulary];
#pragma omp for schedule(static)
        for (Size row = 0; row < rows; row++) {
            T* x = logits + row * vocabulary;
            const Size target = targets[row];
            float largest = -INF, sum = 0;
#pragma omp simd reduction(max : largest)
            for (Size i = 0; i < vocabulary; i++) largest = wide(x[i]) > largest ? wide(x[i]) : largest;
#pragma omp simd reduction(+ : sum)
            for (Size i = 0; i < vocabulary; i++) sum += odds[i] = exponential(wide(x[i]) - largest);
            losses[row] = __builtin_logf(sum) + (largest - wide(x[target]));
            odds[target] -= sum;
            const float share = 1 / sum;
            SIMD for (Size i = 0; i < vocabulary; i++) x[i] = narrow(odds[i] * share);
        }
        delete[] odds;
    }
}
