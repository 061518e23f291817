// What the kernels share. They are built once for each type `T` of their inputs, and compute in fp32.
#include <stdint.h>
#include <string.h>

#define KERNEL extern "C" void
#define EACH _Pragma("omp parallel for schedule(static)")
#define UNROLL _Pragma("GCC unroll 8")
#define SIMD _Pragma("omp simd")

typedef int64_t Size;
const float INF = __builtin_inff();

template <class To, class From>
static inline To reinterpret(From x) {
    To y;
    memcpy(&y, &x, sizeof y);
    return y;
}

// The upper half of a float. Rounds to the nearest, and a tie to even.
static inline uint32_t upper_half(float x) {
    uint32_t bits = reinterpret<uint32_t>(x);
    return (bits + 0x7fff + (bits >> 16 & 1)) >> 16;
}

static inline float wide(float x) { return x; }
static inline float wide(uint16_t x) { return reinterpret<float>(uint32_t(x) << 16); }
static inline Size least(Size a, Size b) { return a < b ? a : b; }

#ifdef BF16
typedef uint16_t T;
static inline T narrow(float x) { return upper_half(x); }
#else
typedef float T;
static inline T narrow(float x) { return x; }
#endif

// Unlike libm's, it is vectorised. It is within 3e-7 of e^x, gives 0 below -87, and keeps a NaN.
static inline float exponential(float x) {
    const float ROUNDER = 12582912.f;  // adding it leaves a whole number in the lowest bits
    float bounded = x > 88.f ? 88.f : x, shifted = bounded * 1.44269504f + ROUNDER, twos = shifted - ROUNDER;
    float r = bounded - twos * 0.693359375f + twos * 2.12194440e-4f;
    float rest = 1 + r * (0.999999701f +
                          r * (0.499991506f + r * (0.166676521f + r * (0.0418978221f + r * 0.00828929059f))));
    return x < -87.f ? 0.f : rest * reinterpret<float>((reinterpret<uint32_t>(shifted) + 127) << 23);
}

// Zeros, from the start of a cache line.
template <class Number>
struct Buffer {
    Number *memory, *at;
    Buffer(Size count)
        : memory(new Number[count + 64]()), at((Number*)((uintptr_t(memory) + 63) / 64 * 64)) {}
    ~Buffer() { delete[] memory; }
    operator Number*() const { return at; }
};
