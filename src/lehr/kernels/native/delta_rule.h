// The gated delta rule, for one head of one row at a time, in chunks that stay in the nearest cache.
//
// Tensors are as in delta_rule.py. In a chunk that begins with the state S, position t keeps a[t] of S and
// D[t, s] of what position s wrote, and e is D's last row. With A = K K' * D below the diagonal and
// P = Q K' * D,
//
//     errors W = V - a K S - A U,    corrections U = beta W,    Y = a Q S + P U,    S <- a[last] S + K' e U.
//
// The forward pass keeps W, and the state before each span. From them one product gives each chunk's state.

#include <deque>

#define APART __attribute__((noinline))  // one copy, which builds sooner

const Size CHUNK = 16;  // the work within a chunk grows with its square, and the rest does not shrink
const Size SPAN = 8 * CHUNK;
const int CHUNK_VECTORS = CHUNK > LANES ? 2 : 1;  // in a tile of a product with CHUNK columns

typedef float Four __attribute__((vector_size(16), may_alias));

static inline Size filled(Size count, Size multiple) { return (count + multiple - 1) / multiple * multiple; }
static inline Vector& vector(float* x) { return *(Vector*)x; }

// By halves: the compiler's own reduction adds the lanes one after another.
static inline float sum_of(Vector x) {
    Four parts[LANES / 4];
    memcpy(parts, &x, sizeof x);
    UNROLL for (int half = LANES / 8; half; half /= 2)
        UNROLL for (int i = 0; i < half; i++) parts[i] += parts[i + half];
    return (parts[0][0] + parts[0][2]) + (parts[0][1] + parts[0][3]);
}

static inline float dot(Size count, const float* a, const float* b) {
    Vector sums = {};
    Size i = 0;
    for (; i + LANES <= count; i += LANES) sums += *(const Vector*)(a + i) * *(const Vector*)(b + i);
    float sum = sum_of(sums);
    for (; i < count; i++) sum += a[i] * b[i];
    return sum;
}

// A head's rows lie apart, where the processor does not foresee them. These may lie outside the tensor.
template <class Number>
static inline void prefetch(const Number* x, Size first, Size count) {
    for (Size i = first; i < first + count; i += 64 / sizeof(Number))
        __builtin_prefetch((const void*)(uintptr_t(x) + i * sizeof(Number)), 0, 2);
}

// Decays lead to subnormal numbers, on which x86 can be a hundred times slower. In this scope they are 0.
struct FlushToZero {
#ifdef __SSE__
    const unsigned before = __builtin_ia32_stmxcsr();
    FlushToZero() { __builtin_ia32_ldmxcsr(before | 0x8040); }
    ~FlushToZero() { __builtin_ia32_ldmxcsr(before); }
#endif
};

// A product's left operand, which is read a number at a time and so may as well be transposed.
struct Left {
    const float* at;
    Size row_step, column_step;
};

// In fp32. Its sizes are filled up with zeros to whole tiles.
struct Matrix {
    const Size rows, columns;
    Buffer<float> values{rows * columns};

    Matrix(Size rows, Size columns) : rows(rows), columns(columns) {}
    float* operator[](Size row) const { return values + row * columns; }
    operator Left() const { return {values, columns, 1}; }
    Left transposed() const { return {values, 1, columns}; }

    // Of `count` rows of `width` numbers that lie `stride` apart. The rest become zeros, so that one
    // task's NaN never reaches the next. The rows that lie `ahead` of these are fetched meanwhile.
    template <class Number>
    APART void read(const Number* x, Size count, Size width, Size stride, Size ahead = 0) {
        for (Size i = 0; i < count; i++) {
            float* row = (*this)[i];
            if (ahead) prefetch(x, (i + ahead) * stride, width);
            SIMD for (Size j = 0; j < width; j++) row[j] = wide(x[i * stride + j]);
            if (width < columns) memset(row + width, 0, (columns - width) * sizeof(float));
        }
        clear_from(count);
    }
    void clear_from(Size row) { memset((*this)[row], 0, (rows - row) * columns * sizeof(float)); }
    template <class Number>
    APART void write(Number* x, Size count, Size width, Size stride, Size ahead = 0) const {
        for (Size i = 0; i < count; i++) {
            const float* row = (*this)[i];
            if (ahead) prefetch(x, (i + ahead) * stride, width);
            SIMD for (Size j = 0; j < width; j++) x[i * stride + j] =
                sizeof(Number) == sizeof(float) ? Number(row[j]) : Number(narrow(row[j]));
        }
    }
    APART void scale(const Matrix& x, const float* factors) {
        for (Size i = 0; i < rows; i++)
            for (Size j = 0; j < columns; j += LANES) vector((*this)[i] + j) = vector(x[i] + j) * factors[i];
    }
    APART void transpose(const Matrix& x) {
        const Size height = rows, width = columns;
        const float* from = x[0];
        float* to = values;
        for (Size i = 0; i < height; i += 4)
            for (Size j = 0; j < width; j += 4) {
                Four in[4];
                UNROLL for (int n = 0; n < 4; n++) in[n] = *(const Four*)(from + (j + n) * height + i);
                UNROLL for (int round = 0; round < 2; round++) {
                    const Four a = in[0], b = in[1], c = in[2], d = in[3];
                    in[0] = Four{a[0], c[0], a[1], c[1]};
                    in[1] = Four{a[2], c[2], a[3], c[3]};
                    in[2] = Four{b[0], d[0], b[1], d[1]};
                    in[3] = Four{b[2], d[2], b[3], d[3]};
                }
                UNROLL for (int n = 0; n < 4; n++) *(Four*)(to + (i + n) * width + j) = in[n];
            }
    }
};

// c = a b + kept onto, in c's first `rows` rows and over b's first `depth`. `onto` may be null, or c.
template <int VECTORS = 2>
APART static void multiply(Size rows, Size depth, Left a, const Matrix& b, Matrix& c,
                           const Matrix* onto = nullptr, float kept = 1) {
    const Size width = c.columns;
    float *right = b[0], *out = c[0], *start = onto ? (*onto)[0] : nullptr;
    for (Size i = 0; i < rows; i += ROWS)
        for (Size j = 0; j < width; j += VECTORS * LANES) {
            Vector sums[ROWS][VECTORS];
            UNROLL for (int r = 0; r < ROWS; r++) UNROLL for (int v = 0; v < VECTORS; v++) sums[r][v] =
                start ? vector(start + (i + r) * width + j + v * LANES) * kept : Vector{};
            const float* left = a.at + i * a.row_step;
            _Pragma("GCC unroll 2") for (Size n = 0; n < depth; n++, left += a.column_step)
                UNROLL for (int r = 0; r < ROWS; r++) UNROLL for (int v = 0; v < VECTORS; v++) sums[r][v] +=
                    left[r * a.row_step] * vector(right + n * width + j + v * LANES);
            UNROLL for (int r = 0; r < ROWS; r++) UNROLL for (int v = 0; v < VECTORS; v++)
                vector(out + (i + r) * width + j + v * LANES) = sums[r][v];
        }
}

// `starts` may be null.
struct Rule {
    Size rows, length, key_heads, heads, key_size, value_size;
    const T *q, *k, *v;
    const float *g, *beta;
    const bool* starts;
    float* errors;  // [rows, heads, length, value size]
    float* states;  // [rows, heads, spans, value size, key size]; null if there will be no backward pass
};

// What both passes know of a chunk.
struct Chunk : Rule {
    const Size key_width = filled(key_size, 2 * LANES), value_width = filled(value_size, 2 * LANES);
    const Size key_stride = key_heads * key_size, value_stride = heads * value_size;
    const Size spans = filled(length, SPAN) / SPAN, area = key_size * value_size;
    Matrix Q{CHUNK, key_width}, K{CHUNK, key_width}, K_t{key_width, CHUNK};
    Matrix W{CHUNK, value_width}, U{CHUNK, value_width}, eU{CHUNK, value_width};
    Matrix D{CHUNK, CHUNK}, A{CHUNK, CHUNK}, P{CHUNK, CHUNK};
    float a[CHUNK], betas[CHUNK];
    const float* const e = D[CHUNK - 1];
    Size ahead = CHUNK;                        // from this chunk's positions to those that are read next
    Size count;                                // of its positions; the rest change no state
    Size gate_at, key_at, value_at, error_at;  // where it begins in each kind of tensor

    Chunk(const Rule& rule) : Rule(rule) {}

    // With its keys and decays. A task is a head of a row.
    void move_to(Size task, Size first) {
        const Size position = task / heads * length + first, head = task % heads;
        count = least(CHUNK, length - first);
        gate_at = position * heads + head;
        key_at = position * key_stride + head / (heads / key_heads) * key_size;
        value_at = gate_at * value_size;
        error_at = (task * length + first) * value_size;
        K.read(k + key_at, count, key_size, key_stride, ahead);

        float decays[CHUNK], kept[CHUNK] = {}, of_state = 1;
        for (Size t = 0; t < CHUNK; t++) {
            betas[t] = t < count ? beta[gate_at + t * heads] : 0;
            decays[t] = t >= count ? 0 : starts && starts[position + t] ? -INF : g[gate_at + t * heads];
        }
        SIMD for (int t = 0; t < CHUNK; t++) decays[t] = exponential(decays[t]);
        for (int t = 0; t < CHUNK; t++) {
            float* row = D[t];
            a[t] = of_state *= decays[t];
            SIMD for (int s = 0; s < CHUNK; s++) row[s] = kept[s] = s == t ? 1 : kept[s] * decays[t];
        }
    }

    // Reads the queries, and forms A and P. Nothing reads A's diagonal.
    void score() {
        Q.read(q + key_at, count, key_size, key_stride, ahead);
        K_t.transpose(K);
        multiply<CHUNK_VECTORS>(count, key_size, K, K_t, A);
        multiply<CHUNK_VECTORS>(count, key_size, Q, K_t, P);
        decay(A);
        decay(P);
    }

    void decay(Matrix& scores) const {
        for (Size i = 0; i < count * CHUNK; i += LANES) vector(scores[0] + i) *= vector(D[0] + i);
        scores.clear_from(count);
    }

    // Solves x[t] = right[t] - sum of A[t, s] beta[s] x[s] over earlier s, or with A' over later ones.
    // `x` holds the right side at first, and `scaled` gets beta x.
    template <bool IS_TRANSPOSED>
    void substitute(Matrix& x, Matrix& scaled) const {
        const float* system = A[0];
        for (Size j = 0; j < value_width; j += LANES) {
            Vector column[CHUNK];
            _Pragma("GCC unroll 16") for (int n = 0; n < CHUNK; n++) {
                const int t = IS_TRANSPOSED ? CHUNK - 1 - n : n;
                Vector sum = vector(x[t] + j);
                _Pragma("GCC unroll 16") for (int m = 0; m < n; m++) sum -=
                    system[IS_TRANSPOSED ? (CHUNK - 1 - m) * CHUNK + t : t * CHUNK + m] * column[m];
                vector(x[t] + j) = sum;
                vector(scaled[t] + j) = column[n] = sum * betas[t];
            }
        }
    }
};

struct Forward : Chunk {
    using Chunk::Chunk;
    Matrix S{key_width, value_width}, S_t{value_width, key_width}, Y{CHUNK, value_width};
    Matrix scaled{CHUNK, key_width};

    void run(Size task, const float* first_state, T* y, float* last_state) {
        first_state ? S.read(first_state + task * area, key_size, value_size, value_size) : S.clear_from(0);
        for (Size first = 0; first < length; first += CHUNK) {
            if (states && first % SPAN == 0) {
                S_t.transpose(S);
                S_t.write(states + (task * spans + first / SPAN) * area, value_size, key_size, key_size);
            }
            move_to(task, first);
            step();
            Y.write(y + value_at, count, value_size, value_stride, ahead);
            if (states) W.write(errors + error_at, count, value_size, value_size, ahead);
        }
        S.write(last_state + task * area, key_size, value_size, value_size);
    }

    void step() {
        float minus_a[CHUNK];
        for (Size t = 0; t < CHUNK; t++) minus_a[t] = -a[t];
        score();
        W.read(v + value_at, count, value_size, value_stride, ahead);
        scaled.scale(K, minus_a);
        multiply(count, key_size, scaled, S, W, &W);
        substitute<false>(W, U);
        scaled.scale(Q, a);
        multiply(count, key_size, scaled, S, Y);
        multiply(count, count, P, U, Y, &Y);
        eU.scale(U, e);
        multiply(key_size, count, K.transposed(), eU, S, &S, a[CHUNK - 1]);
    }
};

// Those by q and k have a head for each of v's.
struct Gradients {
    const T* y;
    const float* last_state;
    T *q, *k, *v;
    float *g, *beta, *first_state;
};

struct Backward : Chunk {
    using Chunk::Chunk;
    std::deque<Matrix> S_t;  // before each chunk of a span
    Matrix dS{key_width, value_width}, dS_t{value_width, key_width}, U_t{value_width, CHUNK};
    Matrix dY{CHUNK, value_width}, dU{CHUNK, value_width}, dW{CHUNK, value_width};
    Matrix a_dY{CHUNK, value_width}, a_dW{CHUNK, value_width};
    Matrix dQ{CHUNK, key_width}, dK{CHUNK, key_width}, dK_written{CHUNK, key_width};
    Matrix dP{CHUNK, CHUNK}, dA{CHUNK, CHUNK}, symmetric{CHUNK, CHUNK};
    float dg[CHUNK];

    void run(Size task, const Gradients& by) {
        dS.read(by.last_state + task * area, key_size, value_size, value_size);
        for (Size span = spans - 1; span >= 0; span--) {
            const Size first = span * SPAN, chunks = filled(least(SPAN, length - first), CHUNK) / CHUNK;
            while (Size(S_t.size()) < chunks) S_t.emplace_back(value_width, key_width);
            S_t[0].read(states + (task * spans + span) * area, value_size, key_size, key_size);
            ahead = CHUNK;
            for (Size n = 0; n + 1 < chunks; n++) {
                recall(task, first + n * CHUNK);
                multiply(value_size, CHUNK, eU.transposed(), K, S_t[n + 1], &S_t[n], a[CHUNK - 1]);
            }
            ahead = -CHUNK;
            for (Size n = chunks - 1; n >= 0; n--) {
                recall(task, first + n * CHUNK);
                dY.read(by.y + value_at, count, value_size, value_stride, ahead);
                step(S_t[n]);
                dQ.write(by.q + gate_at * key_size, count, key_size, heads * key_size, ahead);
                dK.write(by.k + gate_at * key_size, count, key_size, heads * key_size, ahead);
                dW.write(by.v + value_at, count, value_size, value_stride, ahead);
                for (Size t = 0; t < count; t++) {
                    by.g[gate_at + t * heads] = dg[t];
                    by.beta[gate_at + t * heads] = dot(value_width, dU[t], W[t]);
                }
            }
        }
        dS.write(by.first_state + task * area, key_size, value_size, value_size);
    }

    void recall(Size task, Size first) {
        move_to(task, first);
        W.read(errors + error_at, count, value_size, value_size, ahead);
        U.scale(W, betas);
        eU.scale(U, e);
    }

    // dS goes from the gradient by the state after the chunk to that by the state before it.
    void step(const Matrix& before_t) {
        float minus_a[CHUNK];
        for (Size t = 0; t < CHUNK; t++) minus_a[t] = -a[t];
        score();
        multiply(CHUNK, key_size, K, dS, dU);
        dU.scale(dU, e);
        multiply(CHUNK, count, P.transposed(), dY, dU, &dU);
        substitute<true>(dU, dW);

        // Through the states.
        a_dY.scale(dY, a);
        a_dW.scale(dW, minus_a);
        dS_t.transpose(dS);
        multiply(CHUNK, value_size, a_dY, before_t, dQ);
        multiply(CHUNK, value_size, a_dW, before_t, dK);
        multiply(CHUNK, value_size, eU, dS_t, dK_written);
        multiply(key_size, count, Q.transposed(), a_dY, dS, &dS, a[CHUNK - 1]);
        multiply(key_size, count, K.transposed(), a_dW, dS, &dS);

        // Through the scores. dA has the opposite sign.
        U_t.transpose(U);
        multiply<CHUNK_VECTORS>(CHUNK, value_size, dY, U_t, dP);
        multiply<CHUNK_VECTORS>(CHUNK, value_size, dW, U_t, dA);
        sum_over_decays(before_t);
        decay(dP);
        decay(dA);
        for (Size t = 0; t < CHUNK; t++) dA[t][t] = 0;
        symmetric.transpose(dA);
        for (Size i = 0; i < CHUNK * CHUNK; i += LANES)
            vector(symmetric[0] + i) = -vector(symmetric[0] + i) - vector(dA[0] + i);
        for (Size i = 0; i < CHUNK * key_width; i += LANES) vector(dK[0] + i) += vector(dK_written[0] + i);
        multiply(CHUNK, count, dP, K, dQ, &dQ);
        multiply(CHUNK, count, dP.transposed(), Q, dK, &dK);
        multiply(CHUNK, count, symmetric, K, dK, &dK);
    }

    // dg[t] is the sum over all that is written before t and read from t on. No term is added and taken away
    // again, as in a difference of running sums, so a strong decay's small gradient keeps its digits.
    void sum_over_decays(const Matrix& before_t) {
        float of_position[CHUNK], of_state = a[CHUNK - 1] * dot(value_size * key_width, before_t[0], dS_t[0]);
        for (Size s = 0; s < CHUNK; s++) of_position[s] = dot(key_width, K[s], dK_written[s]);
        for (int t = count - 1; t >= 0; t--) {
            const float *p = P[t], *dp = dP[t], *system = A[t], *d_system = dA[t];
            float sum = 0;
            of_state += dot(key_width, Q[t], dQ[t]) + dot(key_width, K[t], dK[t]);
#pragma omp simd reduction(+ : sum)
            for (int s = 0; s < CHUNK; s++) {
                of_position[s] += dp[s] * p[s] - d_system[s] * system[s];
                sum += s < t ? of_position[s] : 0;
            }
            dg[t] = of_state + sum;
        }
    }
};

// `first_state` may be null.
KERNEL delta_rule(Size rows, Size length, Size key_heads, Size heads, Size key_size, Size value_size,
                  const T* q, const T* k, const T* v, const float* g, const float* beta, const bool* starts,
                  float* errors, float* states, const float* first_state, T* y, float* last_state) {
    const Rule rule{rows, length, key_heads, heads, key_size, value_size,
                    q, k, v, g, beta, starts, errors, states};
#pragma omp parallel
    {
        FlushToZero scope;
        Forward pass(rule);
#pragma omp for schedule(static)
        for (Size task = 0; task < rows * heads; task++) pass.run(task, first_state, y, last_state);
    }
}

KERNEL delta_rule_backward(Size rows, Size length, Size key_heads, Size heads, Size key_size, Size value_size,
                           const T* q, const T* k, const T* v, const float* g, const float* beta,
                           const bool* starts, float* errors, float* states, const T* dy, const float* d_last,
                           T* dq, T* dk, T* dv, float* dg, float* d_beta, float* d_first) {
    const Rule rule{rows, length, key_heads, heads, key_size, value_size,
                    q, k, v, g, beta, starts, errors, states};
    const Gradients by{dy, d_last, dq, dk, dv, dg, d_beta, d_first};
#pragma omp parallel
    {
        FlushToZero scope;
        Backward pass(rule);
#pragma omp for schedule(static)
        for (Size task = 0; task < rows * heads; task++) pass.run(task, by);
    }
}
