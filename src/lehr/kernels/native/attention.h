// Causal attention in tiles that stay in the nearest cache (Dao et al., 2022).
//
// Tensors are [rows, length, heads, size]. Scores are [keys, queries], so a softmax runs down the columns and
// needs no sums across a vector. `size` is a multiple of 32.
//
// With `ends`, the one row is a tree: a key is seen from its own position up to its end. `ends` fills whole tiles.

const Size ROW_TILE = 64, TREE_TILE = 32;  // most of a tree's scores are masked, and small tiles skip more

// c[m, n] = a[m, k] b[k, n], or += with `adds`.
static void multiply(Size m, Size k, Size n, const Word* a, const Word* b, float* c, bool adds) {
    const Size words = k / PACK;
    for (Size j = 0; j < n; j += 2 * LANES)
        for (Size i = 0; i < m; i += ROWS) {
            Vector sums[ROWS][2] = {};
            for (Size w = 0; w < words; w++) {
                const Vector* right = (const Vector*)(b + w * n + j);
                UNROLL for (int r = 0; r < ROWS; r++) UNROLL for (int v = 0; v < 2; v++) sums[r][v] =
                    add_product(sums[r][v], a[(i + r) * words + w], right[v]);
            }
            UNROLL for (int r = 0; r < ROWS; r++) {
                Vector* out = (Vector*)(c + (i + r) * n + j);
                UNROLL for (int v = 0; v < 2; v++) out[v] = adds ? out[v] + sums[r][v] : sums[r][v];
            }
        }
}

template <class Number>
static void transpose(Size rows, Size columns, const Number* x, Number* out) {
    for (Size j = 0; j < columns; j++)
        for (Size i = 0; i < rows; i++) out[j * rows + i] = x[i * columns + j];
}

// One head of one row, tile by tile. Positions past the end are zeros.
template <Size TILE>
struct Head {
    Size length, size, stride, words = TILE * size / PACK;
    Buffer<T> tile{TILE * size};
    Buffer<Word> packed{words};

    Head(Size length, Size heads, Size size) : length(length), size(size), stride(heads * size) {}
    Size count(Size n) const { return least(TILE, length - n * TILE); }

    const T* read(const T* x, Size n) {
        for (Size i = 0; i < count(n); i++)
            memcpy(tile + i * size, x + (n * TILE + i) * stride, size * sizeof(T));
        memset(tile + count(n) * size, 0, (TILE - count(n)) * size * sizeof(T));
        return tile;
    }
    void left(const T* x, Size n, Word* out) { as_left(TILE, size, read(x, n), out); }
    void right(const T* x, Size n, Word* out) { as_right(TILE, size, read(x, n), out); }
    void left_transposed(const T* x, Size n, Word* out) {
        right(x, n, packed);
        transpose<Word>(TILE / PACK, size, packed, out);
    }
    void right_transposed(const T* x, Size n, Word* out) {
        left(x, n, packed);
        transpose<Word>(TILE, size / PACK, packed, out);
    }
    void write(const float* values, Size n, float scale, T* x) const {
        for (Size i = 0; i < count(n); i++)
            SIMD for (Size j = 0; j < size; j++) x[(n * TILE + i) * stride + j] =
                narrow(values[i * size + j] * scale);
    }
};

// Whether some query of tile m sees a key of tile n, which is no later.
template <Size TILE>
static bool sees(const int32_t* ends, Size m, Size n) {
    bool found = !ends;
    for (Size key = n * TILE; !found && key < (n + 1) * TILE; key++) found = ends[key] > m * TILE;
    return found;
}

template <Size TILE>
static void score(Size size, const Word* keys, const Word* queries, const int32_t* ends, Size m, Size n,
                  float* scores) {
    multiply(TILE, size, TILE, keys, queries, scores, false);
    for (int key = 0; (ends || n == m) && key < TILE; key++) {
        const int first = n == m ? key : 0, end = ends ? ends[n * TILE + key] - m * TILE : TILE;
        SIMD for (int i = 0; i < TILE; i++) scores[key * TILE + i] =
            i < first || i >= end ? -INF : scores[key * TILE + i];
    }
}

// `totals` is [rows, heads, whole tiles], and gets the log-sum-exp of each query's scores.
template <Size TILE>
static void forward(Size rows, Size length, Size heads, Size kv_heads, Size size, const T* q, const T* k,
                    const T* v, const int32_t* ends, T* y, float* totals) {
    const Size tiles = (length + TILE - 1) / TILE, words = TILE * size / PACK;
    const float scale = 1 / __builtin_sqrtf(size);
#pragma omp parallel
    {
        Head<TILE> own(length, heads, size), shared(length, kv_heads, size);
        Buffer<Word> keys(tiles * words), values(tiles * words), queries(words), weights(TILE * TILE / PACK);
        Buffer<float> scores(TILE * TILE), mixed(size * TILE), result(TILE * size);
        Size held = -1;
#pragma omp for schedule(static)
        for (Size task = 0; task < rows * heads; task++) {
            const Size row = task / heads, head = task % heads, at = (row * length * heads + head) * size;
            const Size kv_at = (row * length * kv_heads + head / (heads / kv_heads)) * size;
            for (Size n = 0; n < tiles && held != kv_at; n++) {
                shared.left(k + kv_at, n, keys + n * words);
                shared.left_transposed(v + kv_at, n, values + n * words);
            }
            held = kv_at;
            for (Size m = 0; m < tiles; m++) {
                float before[TILE], largest[TILE], sum[TILE] = {}, kept[TILE];
                for (Size i = 0; i < TILE; i++) largest[i] = -__FLT_MAX__;  // a query may see nothing at first
                own.right_transposed(q + at, m, queries);
                for (Size n = 0, seen = 0; n <= m; n++) {
                    if (!sees<TILE>(ends, m, n)) continue;
                    score<TILE>(size, keys + n * words, queries, ends, m, n, scores);
                    memcpy(before, largest, sizeof before);
                    for (float* s = scores; s < scores + TILE * TILE; s += TILE)
                        SIMD for (Size i = 0; i < TILE; i++) largest[i] =
                            s[i] > largest[i] ? s[i] : largest[i];
                    SIMD for (Size i = 0; i < TILE; i++) sum[i] *= kept[i] =
                        exponential((before[i] - largest[i]) * scale);
                    for (float* s = scores; s < scores + TILE * TILE; s += TILE)
                        SIMD for (Size i = 0; i < TILE; i++) sum[i] += s[i] =
                            exponential((s[i] - largest[i]) * scale);
                    for (float* x = mixed; seen && x < mixed + size * TILE; x += TILE)
                        SIMD for (Size i = 0; i < TILE; i++) x[i] *= kept[i];
                    as_right<float>(TILE, TILE, scores, weights);
                    multiply(size, TILE, TILE, values + n * words, weights, mixed, seen++ > 0);
                }
                for (Size i = 0; i < TILE; i++)
                    totals[(task * tiles + m) * TILE + i] = largest[i] * scale + __builtin_logf(sum[i]);
                for (float* x = mixed; x < mixed + size * TILE; x += TILE)
                    SIMD for (Size i = 0; i < TILE; i++) x[i] /= sum[i];
                transpose<float>(size, TILE, mixed, result);
                own.write(result, m, 1, y + at);
            }
        }
    }
}

// `dk` and `dv` have `groups` heads, each the sum over a part of those that share a key.
template <Size TILE>
static void backward(Size rows, Size length, Size heads, Size kv_heads, Size groups, Size size, const T* dy,
                     const T* q, const T* k, const T* v, const int32_t* ends, const T* y, const float* totals,
                     T* dq, T* dk, T* dv) {
    const Size tiles = (length + TILE - 1) / TILE, words = TILE * size / PACK, area = TILE * size;
    const float scale = 1 / __builtin_sqrtf(size);
#pragma omp parallel
    {
        Head<TILE> own(length, heads, size), shared(length, kv_heads, size), grouped(length, groups, size);
        Buffer<Word> keys(tiles * words), keys_t(tiles * words), values(tiles * words),
            weights(TILE * TILE / PACK);
        Buffer<Word> queries(words), queries_t(words), outer(words), outer_t(words);
        Buffer<float> p(TILE * TILE), ds(TILE * TILE), d_keys(tiles * area), d_values(tiles * area);
        Buffer<float> d_queries_t(area), d_queries(area);
#pragma omp for schedule(static)
        for (Size task = 0; task < rows * groups; task++) {
            const Size row = task / groups, group = task % groups, members = heads / groups;
            const Size kv_at = (row * length * kv_heads + group / (groups / kv_heads)) * size;
            for (Size n = 0; n < tiles; n++) {
                shared.left(k + kv_at, n, keys + n * words);
                shared.left_transposed(k + kv_at, n, keys_t + n * words);
                shared.left(v + kv_at, n, values + n * words);
            }
            for (Size head = group * members; head < (group + 1) * members; head++)
                for (Size m = 0, at = (row * length * heads + head) * size; m < tiles; m++) {
                    const float* total = totals + ((row * heads + head) * tiles + m) * TILE;
                    float along[TILE] = {};
                    for (Size i = 0; i < own.count(m); i++) {
                        const Size first = at + (m * TILE + i) * own.stride;
                        float sum = 0;
#pragma omp simd reduction(+ : sum)
                        for (Size j = 0; j < size; j++) sum += wide(dy[first + j]) * wide(y[first + j]);
                        along[i] = sum;
                    }
                    own.right(q + at, m, queries), own.right_transposed(q + at, m, queries_t);
                    own.right(dy + at, m, outer), own.right_transposed(dy + at, m, outer_t);
                    for (Size n = 0, seen = 0; n <= m; n++) {
                        if (!sees<TILE>(ends, m, n)) continue;
                        const bool is_first = n == m && head == group * members;  // to reach these keys
                        score<TILE>(size, keys + n * words, queries_t, ends, m, n, p);
                        multiply(TILE, size, TILE, values + n * words, outer_t, ds, false);
                        for (Size key = 0; key < TILE * TILE; key += TILE)
                            SIMD for (Size i = 0; i < TILE; i++) {
                                p[key + i] = exponential(p[key + i] * scale - total[i]);
                                ds[key + i] = p[key + i] * (ds[key + i] - along[i]);
                            }
                        as_left<float>(TILE, TILE, p, weights);
                        multiply(TILE, TILE, size, weights, outer, d_values + n * area, !is_first);
                        as_left<float>(TILE, TILE, ds, weights);
                        multiply(TILE, TILE, size, weights, queries, d_keys + n * area, !is_first);
                        as_right<float>(TILE, TILE, ds, weights);
                        multiply(size, TILE, TILE, keys_t + n * words, weights, d_queries_t, seen++ > 0);
                    }
                    transpose<float>(size, TILE, d_queries_t, d_queries);
                    own.write(d_queries, m, scale, dq + at);
                }
            for (Size n = 0, at = (row * length * groups + group) * size; n < tiles; n++) {
                grouped.write(d_keys + n * area, n, scale, dk + at);
                grouped.write(d_values + n * area, n, 1, dv + at);
            }
        }
    }
}

KERNEL attention(Size rows, Size length, Size heads, Size kv_heads, Size size, const T* q, const T* k,
                 const T* v, const int32_t* ends, T* y, float* totals) {
    const auto tiled = ends ? forward<TREE_TILE> : forward<ROW_TILE>;
    tiled(rows, length, heads, kv_heads, size, q, k, v, ends, y, totals);
}

KERNEL attention_backward(Size rows, Size length, Size heads, Size kv_heads, Size groups, Size size,
                          const T* dy, const T* q, const T* k, const T* v, const int32_t* ends, const T* y,
                          const float* totals, T* dq, T* dk, T* dv) {
    const auto tiled = ends ? backward<TREE_TILE> : backward<ROW_TILE>;
    tiled(rows, length, heads, kv_heads, groups, size, dy, q, k, v, ends, y, totals, dq, dk, dv);
}
