// Products of a few rows with a matrix that was laid out for them once. No row's result depends on another.
//
// A matrix lies in panels of PANEL outputs, each [inputs / PACK, PANEL] words, and is read front to back.

#define APART __attribute__((noinline))  // one copy, which builds sooner

const Size PANEL = 2 * LANES;
const Size ROWS_PER_TASK = 128;  // whose inputs stay in the second cache

// As `PackedMatrix` in decoding.py lists it. `down` and `up` are an adapter's, if it has a rank.
struct Packed {
    Size inputs, outputs, rank;
    const Word *panels, *down, *up;
    const float* bias;
};

static inline Size parts_of(Size count, Size size) { return (count + size - 1) / size; }

// Calls `work` with a constant that equals `count`, so that its loops over that many are unrolled.
template <int N>
struct Constant {
    static const int value = N;
};
template <int MOST, class Work>
static inline void with_constant(Size count, Work work) {
    if constexpr (MOST > 1)
        if (count < MOST) return with_constant<MOST - 1>(count, work);
    work(Constant<MOST>());
}

template <class Number>
static void pack_from(Size outputs, Size inputs, const Number* weight, Word* panels) {
    const Size words = inputs / PACK, CHUNK = 64;
    EACH for (Size first = 0; first < outputs; first += PANEL) {
        Word chunk[PANEL][CHUNK] = {};
        for (Size from = 0; from < words; from += CHUNK) {
            const Size count = least(CHUNK, words - from);
            for (Size j = 0; j < least(PANEL, outputs - first); j++)
                as_left(1, count * PACK, weight + (first + j) * inputs + from * PACK, chunk[j]);
            for (Size w = 0; w < count; w++)
                for (Size j = 0; j < PANEL; j++) panels[first * words + (from + w) * PANEL + j] = chunk[j][w];
        }
    }
}

// Of a weight [outputs, inputs] in fp32, or else in T.
KERNEL pack(Size outputs, Size inputs, const float* wide_weight, const T* weight, Word* panels) {
    wide_weight ? pack_from(outputs, inputs, wide_weight, panels)
                : pack_from(outputs, inputs, weight, panels);
}

// Meanwhile it fetches `pace` bytes of what comes `ahead` for each word, so memory works while it multiplies.
template <int R>
static inline void add_tile(Vector (&sums)[R][2], const T* x, Size inputs, const Word* panel,
                            const char* ahead, Size pace) {
    for (Size w = 0; w < inputs / PACK; w++) {
        const Vector* right = (const Vector*)(panel + w * PANEL);
        __builtin_prefetch(ahead + w * pace, 0, 2);
        UNROLL for (int r = 0; r < R; r++) {
            Word left;
            memcpy(&left, x + r * inputs + w * PACK, sizeof left);
            UNROLL for (int v = 0; v < 2; v++) sums[r][v] = add_product(sums[r][v], left, right[v]);
        }
    }
}

// Where a product goes: to `narrowed`, or else in fp32 to `exact`, or onto it.
struct Target {
    T* narrowed;
    float* exact;
    bool adds;

    void take(Size at, const float* values, Size count) const {
        if (narrowed)
            SIMD for (Size i = 0; i < count; i++) narrowed[at + i] = narrow(values[i]);
        else if (adds)
            SIMD for (Size i = 0; i < count; i++) exact[at + i] += values[i];
        else
            SIMD for (Size i = 0; i < count; i++) exact[at + i] = values[i];
    }
};

// For all threads of a team, which do not wait at its end.
APART static void project(const Packed& m, Size rows, const T* x, const T* thin, Size rows_per_task,
                          Target y) {
    const Size panels = parts_of(m.outputs, PANEL), words = m.inputs / PACK;
#pragma omp for schedule(static) nowait
    for (Size task = 0; task < parts_of(rows, rows_per_task) * panels; task++) {
        const Size first = task / panels * rows_per_task, column = task % panels * PANEL;
        const Size tiles = parts_of(least(rows_per_task, rows - first), ROWS);
        const Size pace = parts_of(PANEL * sizeof(Word), tiles), count = least(PANEL, m.outputs - column);
        const Word* panel = m.panels + column * words;
        Vector start[2] = {}, done[ROWS][2];
        if (m.bias) memcpy(start, m.bias + column, sizeof start);
        for (Size tile = 0, row = first; tile < tiles; tile++, row += ROWS) {
            const char* ahead = (const char*)(panel + PANEL * words) + tile * words * pace;
            with_constant<ROWS>(rows - row, [&](auto height) {
                const int R = height.value;
                Vector sums[R][2];
                UNROLL for (int r = 0; r < R; r++) UNROLL for (int v = 0; v < 2; v++) sums[r][v] = start[v];
                add_tile<R>(sums, x + row * m.inputs, m.inputs, panel, ahead, pace);
                if (m.rank)
                    add_tile<R>(sums, thin + row * m.rank, m.rank, m.up + column * m.rank / PACK, ahead, 0);
                UNROLL for (int r = 0; r < R; r++) UNROLL for (int v = 0; v < 2; v++) done[r][v] = sums[r][v];
            });
            for (Size r = 0; r < least(ROWS, rows - row); r++) {
                const Size at = (row + r) * m.outputs + column;
                const float* values = (const float*)done[r];
                count == PANEL ? y.take(at, values, PANEL) : y.take(at, values, count);  // unrolled, or not
            }
        }
    }
}

// An adapter's first product, which `project` takes as `thin` once the team has met.
static void project_down(const Packed& m, Size rows, const T* x, T* thin) {
    if (m.rank) project(Packed{m.inputs, m.rank, 0, m.down}, rows, x, nullptr, ROWS, Target{thin});
}

// Into `wide_y` in fp32, or else into `y`.
KERNEL packed_product(const Packed* m, Size rows, const T* x, T* thin, float* wide_y, T* y) {
#pragma omp parallel
    {
        project_down(*m, rows, x, thin);
#pragma omp barrier
        project(*m, rows, x, thin, ROWS_PER_TASK, Target{y, wide_y});
    }
}

// The outputs of a panel, or 0 where two numbers of T make no word, as without the instructions for bf16.
extern "C" int panel_width() { return sizeof(Word) == PACK * sizeof(T) ? PANEL : 0; }
