// A row's exponentials, each less the largest, go to `odds`. Returns the logarithm of the undiminished sum.
static inline float odds_of(Size count, float sharpness, const T* x, float* odds, float& sum) {
    float largest = -INF, total = 0;
#pragma omp simd reduction(max : largest)
    for (Size i = 0; i < count; i++) largest = wide(x[i]) > largest ? wide(x[i]) : largest;
#pragma omp simd reduction(+ : total)
    for (Size i = 0; i < count; i++) total += odds[i] = exponential((wide(x[i]) - largest) * sharpness);
    sum = total;
    return __builtin_logf(total) + largest * sharpness;
}

// As `chunk_divergence` in divergence.py. `gradient` may be `student`.
KERNEL divergence(Size rows, Size width, Size shared, Size reverse, float sharpness, const T* student,
                  const T* teacher, T* gradient, float* losses) {
#pragma omp parallel
    {
        Buffer<float> student_odds(width), teacher_odds(shared);
        float *q = student_odds, *p = teacher_odds;
#pragma omp for schedule(static)
        for (Size row = 0; row < rows; row++) {
            const T *s = student + row * width, *t = teacher + row * shared;
            T* out = gradient + row * width;
            float q_sum, p_sum, spare_sum, loss = 0, kept = 1;
            const float q_total = odds_of(shared, sharpness, s, q, q_sum);
            const float shift = q_total - odds_of(shared, sharpness, t, p, p_sum);
            if (width > shared) {
                const float spare_total = odds_of(width - shared, sharpness, s + shared, q + shared, spare_sum);
                kept = 1 / (1 + exponential(spare_total - q_total));
                const float share = sharpness / spare_sum / (1 + exponential(q_total - spare_total));
                SIMD for (Size i = shared; i < width; i++) out[i] = narrow(q[i] * share);
            }
            const float* weights = reverse ? q : p;
#pragma omp simd reduction(+ : loss)
            for (Size i = 0; i < shared; i++) {
                const float gap = (wide(s[i]) - wide(t[i])) * sharpness - shift;
                loss += weights[i] == 0 ? 0.f : weights[i] * gap;
            }
            losses[row] = loss = reverse ? loss / q_sum : -loss / p_sum;
            const float q_share = sharpness / q_sum, p_share = sharpness / p_sum;
            if (reverse) {
                SIMD for (Size i = 0; i < shared; i++) {
                    const float gap = (wide(s[i]) - wide(t[i])) * sharpness - shift;
                    out[i] = narrow(q[i] == 0 ? 0.f : q[i] * q_share * (gap - loss + (kept - 1)));
                }
            } else {
                // The difference comes first, so that equal logits give no gradient at all.
                const float ratio = kept * q_share / p_share;
                SIMD for (Size i = 0; i < shared; i++) out[i] = narrow((q[i] * ratio - p[i]) * p_share);
            }
        }
    }
}
