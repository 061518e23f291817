// NF4's codes to their values. A shuffle looks a whole vector of codes up among the 16 levels.

typedef uint32_t Codes __attribute__((vector_size(4 * LANES)));
const int CODES_PER_WORD = 8;

// As many codes as a vector has lanes. The high four bits of a byte are the earlier weight's.
static inline Codes spread(const uint8_t* bytes) {
    uint32_t words[2] = {};
    memcpy(words, bytes, LANES / 2);
    Codes lane;
    UNROLL for (int i = 0; i < LANES; i++) lane[i] = i;
    const Codes word = lane < CODES_PER_WORD ? Codes{} + words[0] : Codes{} + words[1];
    return word >> 4 * ((lane % CODES_PER_WORD) ^ 1) & 15;
}

static inline Vector look_up(const Vector* levels, Codes codes) {
#if defined(__AVX2__) && !defined(__clang__)
    return __builtin_shuffle(levels[0], levels[16 / LANES - 1], codes);
#else
    Vector values;
    for (int i = 0; i < LANES; i++) values[i] = ((const float*)levels)[codes[i]];
    return values;
#endif
}

KERNEL nf4_values(Size blocks, Size size, const uint8_t* codes, const float* scales, const float* levels,
                  T* values) {
    EACH for (Size block = 0; block < blocks; block++) {
        Vector scaled[16 / LANES];
        for (int i = 0; i < 16 / LANES; i++) scaled[i] = ((const Vector*)levels)[i] * scales[block];
        for (Size at = block * size; at < (block + 1) * size; at += LANES) {
            const Vector found = look_up(scaled, spread(codes + at / 2));
            SIMD for (int i = 0; i < LANES; i++) values[at + i] = narrow(found[i]);
        }
    }
}
