// Mamba's selective scan, on CHANNELS channels at a time, whose state stays in the nearest cache.
//
// u, delta and y are [rows, length, channels], B and C [rows, length, state], and A is [state, channels].
// `states` is [rows, chunks, state, channels]: the state before each chunk. `keeps` is 0 where it is cleared.

const Size CHANNELS = 32;

// From `before` to `after`, which may be the same. Both and `decays` are [state, CHANNELS].
static inline void advance(Size state, Size channels, const float* u, const float* delta, const float* A,
                           const float* B, float keeps, const float* before, float* after, float* decays) {
    for (Size n = 0; n < state; n++) SIMD for (Size c = 0; c < CHANNELS; c++) {
            const float decay = decays[n * CHANNELS + c] =
                exponential(delta[c] * A[n * channels + c]) * keeps;
            after[n * CHANNELS + c] = decay * before[n * CHANNELS + c] + delta[c] * u[c] * B[n];
        }
}

KERNEL scan(Size rows, Size length, Size channels, Size state, Size chunk, const float* u, const float* delta,
            const float* A, const float* B, const float* C, const float* keeps, float* y, float* states) {
    const Size parts = channels / CHANNELS, chunks = (length + chunk - 1) / chunk;
    EACH for (Size task = 0; task < rows * parts; task++) {
        const Size row = task / parts, first = task % parts * CHANNELS;
        Buffer<float> h(state * CHANNELS), decays(state * CHANNELS);
        for (Size t = 0; t < length; t++) {
            const Size step = row * length + t, at = step * channels + first;
            for (Size n = 0; t % chunk == 0 && n < state; n++)
                memcpy(states + ((row * chunks + t / chunk) * state + n) * channels + first, h + n * CHANNELS,
                       4 * CHANNELS);
            advance(state, channels, u + at, delta + at, A + first, B + step * state, keeps[step], h, h,
                    decays);
            float sum[CHANNELS] = {};
            for (Size n = 0; n < state; n++)
                SIMD for (Size c = 0; c < CHANNELS; c++) sum[c] += h[n * CHANNELS + c] * C[step * state + n];
            memcpy(y + at, sum, sizeof sum);
        }
    }
}

// dA is [rows, state, channels] and zero, dB and dC are [parts, rows, length, state]. The caller sums them.
KERNEL scan_backward(Size rows, Size length, Size channels, Size state, Size chunk, const float* dy,
                     const float* states, const float* u, const float* delta, const float* A, const float* B,
                     const float* C, const float* keeps, float* du, float* d_delta, float* dA, float* dB,
                     float* dC) {
    const Size parts = channels / CHANNELS, chunks = (length + chunk - 1) / chunk, area = state * CHANNELS;
    EACH for (Size task = 0; task < rows * parts; task++) {
        const Size row = task / parts, part = task % parts, first = part * CHANNELS;
        Buffer<float> h((chunk + 1) * area), decays(chunk * area), carried(area);
        for (Size index = chunks - 1; index >= 0; index--) {
            const Size start = row * length + index * chunk, count = least(chunk, length - index * chunk);
            for (Size n = 0; n < state; n++)
                memcpy(h + n * CHANNELS, states + ((row * chunks + index) * state + n) * channels + first,
                       4 * CHANNELS);
            for (Size t = 0, at = start * channels + first; t < count; t++, at += channels)
                advance(state, channels, u + at, delta + at, A + first, B + (start + t) * state,
                        keeps[start + t], h + t * area, h + (t + 1) * area, decays + t * area);
            for (Size t = count - 1; t >= 0; t--) {
                const Size step = start + t, at = step * channels + first,
                           out = (part * rows * length + step) * state;
                float by_drive[CHANNELS] = {}, by_delta[CHANNELS] = {};
                for (Size n = 0; n < state; n++) {
                    const Size own = t * area + n * CHANNELS, rate = n * channels + first;
                    float by_b = 0, by_c = 0;
#pragma omp simd reduction(+ : by_b, by_c)
                    for (Size c = 0; c < CHANNELS; c++) {
                        const float by_state = carried[n * CHANNELS + c] + C[step * state + n] * dy[at + c];
                        const float by_exponent =
                            (carried[n * CHANNELS + c] = by_state * decays[own + c]) * h[own + c];
                        by_b += by_state * delta[at + c] * u[at + c];
                        by_c += dy[at + c] * h[own + area + c];
                        by_drive[c] += by_state * B[step * state + n];
                        by_delta[c] += by_exponent * A[rate + c];
                        dA[row * state * channels + rate + c] += by_exponent * delta[at + c];
                    }
                    dB[out + n] = by_b, dC[out + n] = by_c;
                }
                SIMD for (Size c = 0; c < CHANNELS; c++) {
                    du[at + c] = by_drive[c] * delta[at + c];
                    d_delta[at + c] = by_delta[c] + by_drive[c] * u[at + c];
                }
            }
        }
    }
}
