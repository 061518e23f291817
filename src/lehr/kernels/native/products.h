// What matrix products are made of. A tile of ROWS by two vectors of sums stays in the registers.

#if defined(__AVX512F__)
const int LANES = 16, ROWS = 8;
#elif defined(__AVX2__)
const int LANES = 8, ROWS = 4;
#else
const int LANES = 4, ROWS = 8;
#endif
typedef float Vector __attribute__((vector_size(4 * LANES), aligned(4), may_alias));

// A product's operands are 32-bit words, each of PACK numbers that are neighbours in the sum.
#if defined(BF16) && defined(__AVX512BF16__)
#include <immintrin.h>
const int PACK = 2;
typedef uint32_t Word;
static inline Word word(const float* x, Size step) { return upper_half(x[0]) | upper_half(x[step]) << 16; }
static inline Word word(const T* x, Size step) { return x[0] | Word(x[step]) << 16; }
static inline Vector add_product(Vector sum, Word a, Vector b) {
    return _mm512_dpbf16_ps(sum, (__m512bh)_mm512_set1_epi32(a), (__m512bh)b);
}
#else
const int PACK = 1;
typedef float Word;
template <class Number>
static inline Word word(const Number* x, Size) {
    return wide(*x);
}
static inline Vector add_product(Vector sum, Word a, Vector b) { return sum + a * b; }
#endif

// x[rows, columns] as the left operand, and as the right one.
template <class Number>
static void as_left(Size rows, Size columns, const Number* x, Word* out) {
    SIMD for (Size i = 0; i < rows * columns / PACK; i++) out[i] = word(x + i * PACK, 1);
}

template <class Number>
static void as_right(Size rows, Size columns, const Number* x, Word* out) {
    for (Size i = 0; i < rows / PACK; i++)
        SIMD for (Size j = 0; j < columns; j++) out[i * columns + j] =
            word(x + i * PACK * columns + j, columns);
}
