// Muon's orthogonalisation, with each matrix on one core.
//
// A step multiplies x by a polynomial in its Gram matrix. Those are symmetric and commute, so all their
// products are symmetric too, and only half of each is computed.

const Size STRIP = 2 * LANES;

// Of 4 by 4 numbers.
static inline void transpose_square(const float* x, Size x_stride, float* out, Size out_stride) {
    typedef float Four __attribute__((vector_size(16), aligned(4), may_alias));
    Four rows[4];
    UNROLL for (int i = 0; i < 4; i++) rows[i] = *(const Four*)(x + i * x_stride);
    UNROLL for (int j = 0; j < 4; j++) *(Four*)(out + j * out_stride) =
        Four{rows[0][j], rows[1][j], rows[2][j], rows[3][j]};
}

// With zeros up to whole strips. Its rows are a little longer still, or they would share their cache sets.
struct Matrix {
    Size rows, columns, stride = columns + 16;
    Buffer<float> values{rows * stride};

    Matrix(Size rows, Size columns) : rows(padded(rows)), columns(padded(columns)) {}
    static Size padded(Size size) { return (size + STRIP - 1) / STRIP * STRIP; }
    float* operator[](Size row) const { return values + row * stride; }

    void transpose_into(Matrix& out) const {
        for (Size first = 0; first < rows; first += STRIP)
            for (Size j = 0; j < columns; j += 4)
                for (Size i = first; i < first + STRIP; i += 4)
                    transpose_square((*this)[i] + j, stride, out[j] + i, out.stride);
    }
};

static inline void multiply_tile(Size words, const Word* left, Size left_stride, const Word* right,
                                 Size right_stride, float* out, Size out_stride) {
    Vector sums[ROWS][2] = {};
#pragma GCC unroll 4
    for (Size w = 0; w < words; w++) {
        const Vector* strip = (const Vector*)(right + w * right_stride);
        UNROLL for (int r = 0; r < ROWS; r++) UNROLL for (int v = 0; v < 2; v++) sums[r][v] =
            add_product(sums[r][v], left[r * left_stride + w], strip[v]);
    }
    UNROLL for (int r = 0; r < ROWS; r++) {
        Vector* row = (Vector*)(out + r * out_stride);
        UNROLL for (int v = 0; v < 2; v++) row[v] = sums[r][v];
    }
}

struct NewtonSchulz {
    const Size shorter, longer;
    const float a, b, c;
    Matrix wide{shorter, longer}, tall{longer, shorter};  // x, both ways round
    Matrix rest{shorter, longer};
    Matrix gram{shorter, shorter}, factor{shorter, shorter};
    Matrix joined{shorter, shorter}, spare{shorter, shorter};
    const Size packed_words = PACK == 1 ? 0 : wide.stride * tall.stride / PACK;
    Buffer<Word> packed_left{packed_words}, packed_right{packed_words};

    void product(const Matrix& x, const Matrix& y, Matrix& out, bool is_symmetric = true) {
        const Word* left = (const Word*)x[0];
        const Word* right = (const Word*)y[0];
        if (PACK > 1) {
            as_left(x.rows, x.stride, x[0], packed_left);
            as_right(y.rows, y.stride, y[0], packed_right);
            left = packed_left;
            right = packed_right;
        }
        const Size words = x.columns / PACK, stride = x.stride / PACK;
        for (Size j = 0; j < out.columns; j += STRIP)
            for (Size i = is_symmetric ? j : 0; i < out.rows; i += ROWS) {
                multiply_tile(words, left + i * stride, stride, right + j, y.stride, out[i] + j, out.stride);
                if (!is_symmetric || i < j + STRIP) continue;
                for (Size row = i; row < i + ROWS; row += 4)
                    for (Size column = j; column < j + STRIP; column += 4)
                        transpose_square(out[row] + column, out.stride, out[column] + row, out.stride);
            }
    }

    void polynomial(Matrix& out) {
        product(gram, gram, out);
        for (Size i = 0; i < out.rows; i++) {
            SIMD for (Size j = 0; j < out.columns; j++) out[i][j] = c * out[i][j] + b * gram[i][j];
            out[i][i] += a;
        }
    }

    // The small factors of these steps are joined first, and multiply x once.
    void iterate(Size steps) {
        product(wide, tall, gram);
        polynomial(joined);
        Matrix* turns[] = {&joined, &spare};
        for (Size step = 1; step < steps; step++) {
            Matrix &so_far = *turns[(step - 1) % 2], &next = *turns[step % 2];
            const Matrix& last = step == 1 ? joined : factor;
            product(last, gram, next);
            product(next, last, gram);
            polynomial(factor);
            product(factor, so_far, next);
        }
        Matrix& all = *turns[(steps - 1) % 2];
        for (Size i = 0; i < all.rows; i++) all[i][i] -= a;  // the largest term need not be rounded to bf16
        product(all, wide, rest, false);
        SIMD for (Size i = 0; i < wide.rows * wide.stride; i++) wide[0][i] = a * wide[0][i] + rest[0][i];
        wide.transpose_into(tall);
    }
};

// In place. Up to `most_joined` steps share one Gram matrix.
KERNEL orthogonalise(Size count, Size rows, Size columns, Size steps, Size most_joined, float a, float b,
                     float c, float eps, float* matrices) {
    const bool is_tall = rows > columns;
#pragma omp parallel
    {
        NewtonSchulz iteration{is_tall ? columns : rows, is_tall ? rows : columns, a, b, c};
        Matrix& x = is_tall ? iteration.tall : iteration.wide;
        Matrix& turned = is_tall ? iteration.wide : iteration.tall;
#pragma omp for schedule(dynamic)
        for (Size index = 0; index < count; index++) {
            float* matrix = matrices + index * rows * columns;
            double squares = 0;
#pragma omp simd reduction(+ : squares)
            for (Size i = 0; i < rows * columns; i++) squares += double(matrix[i]) * matrix[i];
            if (squares == 0) continue;  // as in an expert that has had no token yet
            const float norm = __builtin_sqrt(squares), scale = 1 / (norm > eps ? norm : eps);
            for (Size i = 0; i < rows; i++)
                SIMD for (Size j = 0; j < columns; j++) x[i][j] = matrix[i * columns + j] * scale;
            x.transpose_into(turned);
            for (Size left = steps; left > 0;) {
                const Size together = (left - 1) % most_joined + 1;
                iteration.iterate(together);
                left -= together;
            }
            for (Size i = 0; i < rows; i++) memcpy(matrix + i * columns, x[i], columns * sizeof(float));
        }
    }
}
