// One new token for each row: its attention, a whole block of the usual kind, and the sums that a draw needs.
#include "numbers.h"
#include "products.h"

#include "packed.h"

// A row's keys lie in two runs of a pool's slots: its prompt's, which its group shares, and its own.
struct Span {
    Size prompt, prompt_length, own, own_length;  // the last of its own is the new token's
    Size length() const { return prompt_length + own_length; }
    Size slot(Size position) const {
        return position + (position < prompt_length ? prompt : own - prompt_length);
    }
};

// `keys` and `values` are [kv_heads, slots, size], and `size` is a multiple of 32. A window of 0 is none.
struct Pool {
    Size heads, kv_heads, size, slots, window;
    T *keys, *values;
};

const int HEADS_AT_ONCE = ROWS / 2;  // of those that share their keys

static inline Vector load(const float* x) { return *(const Vector*)x; }
static inline Vector load(const uint16_t* x) {
#if defined(BF16) && defined(__AVX512BF16__)  // GCC would widen it in two halves
    return (Vector)_mm512_slli_epi32(_mm512_cvtepu16_epi32(_mm256_loadu_si256((const __m256i*)x)), 16);
#else
    typedef uint16_t Halves __attribute__((vector_size(2 * LANES), aligned(2), may_alias));
    typedef uint32_t Bits __attribute__((vector_size(4 * LANES)));
    return (Vector)(__builtin_convertvector(*(const Halves*)x, Bits) << 16);
#endif
}

// The even or the odd lanes of one vector, and then those of another.
static inline Vector every_other(Vector first, Vector second, int odd) {
    typedef int Lanes __attribute__((vector_size(4 * LANES)));
    Lanes lanes;
    _Pragma("GCC unroll 16") for (int i = 0; i < LANES; i++) lanes[i] = 2 * i + odd;
#ifdef __clang__
    Vector chosen;
    for (int i = 0; i < LANES; i++) chosen[i] = (lanes[i] < LANES ? first : second)[lanes[i] % LANES];
    return chosen;
#else
    return __builtin_shuffle(first, second, lanes);
#endif
}

// The totals of LANES vectors, as one. Each round adds neighbouring lanes.
static inline Vector totals_of(Vector* sums) {
    UNROLL for (int count = LANES / 2; count; count /= 2) UNROLL for (int i = 0; i < count; i++) {
        const Vector first = sums[2 * i], second = sums[2 * i + 1];
        sums[i] = every_other(first, second, 0) + every_other(first, second, 1);
    }
    return sums[0];
}

// Adds the products of LANES * PACK numbers of each.
static inline Vector add_products(Vector sum, const T* a, const T* b) {
#if defined(BF16) && defined(__AVX512BF16__)
    return _mm512_dpbf16_ps(sum, (__m512bh)_mm512_loadu_si512(a), (__m512bh)_mm512_loadu_si512(b));
#else
    return sum + load(a) * load(b);
#endif
}

// Of H queries with `count` keys, in rows of `room`. It fills scores up to whole vectors.
// Meanwhile it fetches the values, which lie `to_values` behind their keys.
template <int H>
static inline void score(const T* queries, const T* keys, Size to_values, Size count, Size size,
                         float* scores, Size room) {
    const float scale = 1 / __builtin_sqrtf(size);
    for (Size first = 0; first < count; first += LANES) {
        Vector sums[H][LANES];
        _Pragma("GCC unroll 1") for (int i = 0; i < LANES; i++) {
            const T* key = keys + least(first + i, count - 1) * size;
            Vector own[H] = {};
            for (Size d = 0; d < size; d += LANES * PACK) {
                __builtin_prefetch(key + to_values + d);
                __builtin_prefetch(key + LANES * size + d);
                UNROLL for (int h = 0; h < H; h++) own[h] =
                    add_products(own[h], queries + h * size + d, key + d);
            }
            UNROLL for (int h = 0; h < H; h++) sums[h][i] = own[h];
        }
        _Pragma("GCC unroll 1") for (int h = 0; h < H; h++) * (Vector*)(scores + h * room + first) =
            totals_of(sums[h]) * scale;
    }
}

// It pads the scores to whole vectors. OpenMP's reductions would take longer than a short row's other work.
APART static void softmax(float* scores, Size count, float cap) {
    if (cap)
        SIMD for (Size i = 0; i < count; i++) scores[i] =
            cap - 2 * cap / (1 + exponential(2 * scores[i] / cap));
    Vector* vectors = (Vector*)scores;
    const Size whole = parts_of(count, LANES);
    Vector largest = *(Vector*)(scores + count) = Vector{} - INF, total = {};
    for (Size i = 0; i < whole; i++) largest = vectors[i] > largest ? vectors[i] : largest;
    UNROLL for (int lanes = LANES; lanes > 1; lanes /= 2) {
        const Vector even = every_other(largest, largest, 0), odd = every_other(largest, largest, 1);
        largest = even > odd ? even : odd;
    }
    const float highest = largest[0];
    SIMD for (Size i = 0; i < whole * LANES; i++) scores[i] = exponential(scores[i] - highest);
    for (Size i = 0; i < whole; i++) total += vectors[i];
    UNROLL for (int lanes = LANES; lanes > 1; lanes /= 2) total =
        every_other(total, total, 0) + every_other(total, total, 1);
    const Vector share = 1 / total;
    for (Size i = 0; i < whole; i++) vectors[i] *= share;
}

// H heads of one row. `weights` has `room` for each.
template <int H>
APART static void attend_with(const Pool& pool, const Span& span, Size kv_head, float cap, const T* queries,
                              float* weights, Size room, T* y) {
    const Size size = pool.size, length = span.length();
    const Size first = pool.window && pool.window < length ? length - pool.window : 0;
    const Size own = first > span.prompt_length ? first : span.prompt_length;
    const T *keys = pool.keys + kv_head * pool.slots * size,
            *values = pool.values + kv_head * pool.slots * size;
    const Size edges[] = {first, own, length};  // of the two runs
    _Pragma("GCC unroll 1") for (int run = 0; run < 2; run++)
        score<H>(queries, keys + span.slot(edges[run]) * size, values - keys, edges[run + 1] - edges[run],
                 size, weights + edges[run], room);
    for (int h = 0; h < H; h++) softmax(weights + h * room + first, length - first, cap);
    for (Size d = 0; d < size; d += PANEL) {
        Vector sums[H][2] = {};
        _Pragma("GCC unroll 1") for (int run = 0; run < 2; run++) {
            const T* value = values + span.slot(edges[run]) * size + d;
            for (Size position = edges[run]; position < edges[run + 1]; position++, value += size)
                UNROLL for (int v = 0; v < 2; v++) UNROLL for (int h = 0; h < H; h++) sums[h][v] +=
                    weights[h * room + position] * load(value + v * LANES);
        }
        UNROLL for (int h = 0; h < H; h++) UNROLL for (int v = 0; v < 2; v++) {
            const Vector sum = sums[h][v];
            SIMD for (int i = 0; i < LANES; i++) y[h * size + d + v * LANES + i] = narrow(sum[i]);
        }
    }
}

// For all threads of a team. `place(row, is_key, head)` may change a query or key, in fp32, before its use.
template <class Place>
static void attend_each(const Pool& pool, Size rows, const Span* spans, float cap, const T* q, const T* k,
                        const T* v, T* y, Place place) {
    const Size size = pool.size, sharing = pool.heads / pool.kv_heads;
    Size room = 0;
    for (Size row = 0; row < rows; row++) room = spans[row].length() > room ? spans[row].length() : room;
    room += LANES;
    Buffer<float> weights(HEADS_AT_ONCE * room), exact(size);
    Buffer<T> queries(HEADS_AT_ONCE * size);
    auto placed = [&](Size row, bool is_key, const T* head, T* result) {
        SIMD for (Size i = 0; i < size; i++) exact[i] = wide(head[i]);
        place(row, is_key, exact);
        SIMD for (Size i = 0; i < size; i++) result[i] = narrow(exact[i]);
    };
#pragma omp for schedule(dynamic, 4)
    for (Size task = 0; task < pool.kv_heads * rows; task++) {
        const Size kv_head = task / rows, row = task % rows, from = (row * pool.kv_heads + kv_head) * size;
        const Span& span = spans[row];
        const Size to = (kv_head * pool.slots + span.slot(span.length() - 1)) * size;
        placed(row, true, k + from, pool.keys + to);
        memcpy(pool.values + to, v + from, size * sizeof(T));
        for (Size head = 0; head < sharing; head += HEADS_AT_ONCE) {
            const Size at = from * sharing + head * size, count = least(HEADS_AT_ONCE, sharing - head);
            for (Size h = 0; h < count; h++) placed(row, false, q + at + h * size, queries + h * size);
            with_constant<HEADS_AT_ONCE>(count, [&](auto heads) {
                attend_with<heads.value>(pool, span, kv_head, cap, queries, weights, room, y + at);
            });
        }
    }
}

// q and y are [rows, heads, size], and k and v [rows, kv_heads, size].
KERNEL attend_to_pool(const Pool* pool, Size rows, const Span* spans, float cap, const T* q, const T* k,
                      const T* v, T* y) {
#pragma omp parallel
    attend_each(*pool, rows, spans, cap, q, k, v, y, [](Size, bool, float*) {});
}

static inline float rms_scale(const float* x, Size width, float eps) {
    float squares = 0;
#pragma omp simd reduction(+ : squares)
    for (Size i = 0; i < width; i++) squares += x[i] * x[i];
    return 1 / __builtin_sqrtf(squares / width + eps);
}

// As `FusedBlock` in decoding.py lists it: RMSNorm, attention, RMSNorm and SwiGLU. The heads' gains may be
// null.
struct UsualBlock {
    const Pool* pool;
    const Packed *q, *k, *v, *out, *gate, *up, *down;
    const float *mixer_gain, *ffn_gain, *q_gain, *k_gain;
};

// It adds to x [rows, width]. `cos` and `sin` are [rows, turned], as in `rotate`. `scratch` is 7 parts of
// `part`.
KERNEL decode_block(const UsualBlock* block, float eps, float cap, Size rows, const Span* spans, Size turned,
                    const float* cos, const float* sin, Size part, T* scratch, float* x) {
    const UsualBlock& b = *block;
    const Size width = b.q->inputs, size = b.pool->size, half = turned / 2;
    T *input = scratch, *results = input + part, *thin = results + 3 * part;

    auto normalise = [&](const float* gain) {
#pragma omp for schedule(static)
        for (Size row = 0; row < rows; row++) {
            const float* own = x + row * width;
            const float scale = rms_scale(own, width, eps);
            SIMD for (Size i = 0; i < width; i++) input[row * width + i] = narrow(own[i] * scale * gain[i]);
        }
    };
    // Each of the matrices times `input`: a single one onto x, and several into the parts of `results`.
    auto multiply_by = [&](const Packed* const* matrices, Size count) {
        Size ranks = 0;
        for (Size i = 0; i < count; i++) {
            project_down(*matrices[i], rows, input, thin + i * part);
            ranks += matrices[i]->rank;
        }
        if (ranks) {
#pragma omp barrier
        }
        for (Size i = 0; i < count; i++) {
            const Target y = count == 1 ? Target{nullptr, x, true} : Target{results + i * part};
            project(*matrices[i], rows, input, thin + i * part, ROWS_PER_TASK, y);
        }
#pragma omp barrier
    };
    auto place = [&](Size row, bool is_key, float* head) {
        if (const float* gain = is_key ? b.k_gain : b.q_gain) {
            const float scale = rms_scale(head, size, eps);
            SIMD for (Size i = 0; i < size; i++) head[i] *= scale * gain[i];
        }
        const Size angles = row * turned + half;
        SIMD for (Size i = 0; i < half; i++) {
            const float first = head[i], second = head[half + i];
            head[i] = first * cos[angles + i] - second * sin[angles + i];
            head[half + i] = second * cos[angles + i] + first * sin[angles + i];
        }
    };
    const Packed *for_attention[] = {b.q, b.k, b.v}, *for_swiglu[] = {b.gate, b.up};

#pragma omp parallel
    {
        normalise(b.mixer_gain);
        multiply_by(for_attention, 3);
        attend_each(*b.pool, rows, spans, cap, results, results + part, results + 2 * part, input, place);
        multiply_by(&b.out, 1);
        normalise(b.ffn_gain);
        multiply_by(for_swiglu, 2);
#pragma omp for simd schedule(static)
        for (Size i = 0; i < rows * b.up->outputs; i++)
            input[i] =
                narrow(wide(results[i]) * wide(results[part + i]) / (1 + exponential(-wide(results[i]))));
        multiply_by(&b.down, 1);
    }
}

// With s = (logit - the row's highest) / temperature: the sum of e^s in each block, and the row's sum of s
// e^s.
KERNEL weigh_logits(Size rows, Size size, Size block, float temperature, const float* logits, int64_t* best,
                    float* sums, float* moments) {
    const Size blocks = parts_of(size, block);
    EACH for (Size row = 0; row < rows; row++) {
        const float* x = logits + row * size;
        float highest = -INF, moment = 0;
        Size at = 0;
        for (Size first = 0; first < size; first += block) {
            float largest = -INF;
#pragma omp simd reduction(max : largest)
            for (Size i = first; i < least(first + block, size); i++)
                largest = x[i] > largest ? x[i] : largest;
            if (largest > highest) highest = largest, at = first;
        }
        while (at < size - 1 && x[at] != highest) at++;
        for (Size first = 0; first < size; first += block) {
            float sum = 0, weighted = 0;
#pragma omp simd reduction(+ : sum, weighted)
            for (Size i = first; i < least(first + block, size); i++) {
                const float s = (x[i] - highest) * (1 / temperature), weight = exponential(s);
                sum += weight;
                weighted += weight == 0 ? 0 : weight * s;
            }
            sums[row * blocks + first / block] = sum;
            moment += weighted;
        }
        best[row] = at;
        moments[row] = moment;
    }
}
