// The yardstick: the gradient of mean(y^2) by a CSR walk over tiles of examples.
// It is no part of gffn. plain.py compiles it, with TILE set to the examples in a tile.

#include <omp.h>
#include <stddef.h>
#include <string.h>

#ifdef __AVX512F__
#define LANES 16
#define EVEN 0, 2, 4, 6, 8, 10, 12, 14, 16, 18, 20, 22, 24, 26, 28, 30
#define ODD 1, 3, 5, 7, 9, 11, 13, 15, 17, 19, 21, 23, 25, 27, 29, 31
#elif defined __AVX__
#define LANES 8
#define EVEN 0, 2, 4, 6, 8, 10, 12, 14
#define ODD 1, 3, 5, 7, 9, 11, 13, 15
#else
#define LANES 4
#define EVEN 0, 2, 4, 6
#define ODD 1, 3, 5, 7
#endif

#define WIDTH (TILE / LANES)
#define FOR(i, n) _Pragma("GCC unroll 32") for (int i = 0; i < (n); i++)
#define even(a, b) __builtin_shufflevector(a, b, EVEN)
#define odd(a, b) __builtin_shufflevector(a, b, ODD)
#define INLINE static inline __attribute__((always_inline))

typedef float Vector __attribute__((vector_size(4 * LANES)));
typedef int Mask __attribute__((vector_size(4 * LANES)));
typedef Vector Row[WIDTH];

// Nodes are numbered level by level: the inputs first and the linear outputs last.
// Weights and their gradient are sorted by source, and `in_edge` lists them by target.
typedef struct {
    int n_inputs, first_output, n_nodes, n_edges, batch, n_threads, stride;
    const int *in_start, *source, *out_start, *target, *in_edge;
    const float *weight, *bias, *x;
    float *weight_bar, *bias_bar;
    float *in_weight; // the weights by target, copied in each step
    Row *rows;        // for each thread, a row for each node
    float *sums;      // for each thread, `stride` partial gradients: edges, then neurons
} Problem;

// The rational approximation that Eigen and XLA use.
INLINE Vector tanh_of(Vector x) {
    Vector limit = (Vector){0} + 7.9053111f;
    Mask sign = (Mask)x & (1 << 31), size = (Mask)x ^ sign, over = (Vector)size > limit;
    x = (Vector)(sign | (over & (Mask)limit) | (~over & size));
    Vector s = x * x, p = s * -2.76076848e-16f + 2.00018790e-13f;
    p = ((p * s - 8.60467152e-11f) * s + 5.12229709e-08f) * s + 1.48572236e-05f;
    p = (p * s + 6.37261929e-04f) * s + 4.89352456e-03f;
    Vector q = (s * 1.19825839e-06f + 1.18534706e-04f) * s + 2.26843463e-03f;
    return x * p / (q * s + 4.89352519e-03f);
}

INLINE void transpose(Vector v[LANES]) {
    FOR(stage, __builtin_ctz(LANES)) {
        Vector next[LANES];
        FOR(i, LANES / 2) {
            next[i] = even(v[2 * i], v[2 * i + 1]);
            next[i + LANES / 2] = odd(v[2 * i], v[2 * i + 1]);
        }
        FOR(i, LANES) v[i] = next[i];
    }
}

// Lane i of the result is the sum of `parts[i]`, at two shuffles for each vector.
INLINE Vector totals(const Vector parts[LANES]) {
    Vector v[LANES];
    FOR(i, LANES) v[i] = parts[i];
    FOR(stage, __builtin_ctz(LANES))
    FOR(i, LANES / 2 >> stage)
    v[i] = even(v[2 * i], v[2 * i + 1]) + odd(v[2 * i], v[2 * i + 1]);
    return v[0];
}

// Sums that are written in descending order, LANES at a time.
INLINE void add_total(float *sums, Vector parts[LANES], unsigned place, Vector part) {
    parts[place % LANES] = part;
    if (place % LANES == 0) *(Vector *)(sums + place) += totals(parts);
}

// A ragged last tile repeats the last example, whose cotangent `backprop` zeroes.
static void load(const Problem *p, Row *rows, int first) {
    int n = p->n_inputs, whole = n - n % LANES;
    for (int k = 0; k < WIDTH; k++) {
        const float *x[LANES];
        FOR(i, LANES) {
            int example = first + k * LANES + i;
            x[i] = p->x + (size_t)n * (example < p->batch ? example : p->batch - 1);
        }
        for (int node = 0; node < whole; node += LANES) {
            Vector v[LANES];
            FOR(i, LANES) memcpy(&v[i], x[i] + node, sizeof(Vector));
            transpose(v);
            FOR(i, LANES) rows[node + i][k] = v[i];
        }
        for (int node = whole; node < n; node++) FOR(i, LANES) rows[node][k][i] = x[i][node];
    }
}

static void forward(const Problem *restrict p, Row *restrict rows) {
    for (int node = p->n_inputs; node < p->n_nodes; node++) {
        Row z;
        FOR(k, WIDTH) z[k] = (Vector){0} + p->bias[node - p->n_inputs];
        for (int e = p->in_start[node]; e < p->in_start[node + 1]; e++)
            FOR(k, WIDTH) z[k] += p->in_weight[e] * rows[p->source[e]][k];
        if (node < p->first_output) FOR(k, WIDTH) z[k] = tanh_of(z[k]);
        FOR(k, WIDTH) rows[node][k] = z[k];
    }
}

// A node pulls its cotangent from its readers, so that one load of each serves both the
// cotangent and the weight's gradient. The cotangent then takes the value's place.
static void backprop(const Problem *restrict p, Row *restrict rows, float *restrict sums,
                     int first) {
    Vector edge_parts[LANES] = {0}, node_parts[LANES] = {0};
    float *node_sums = sums + (p->n_edges + 15) / 16 * 16;
    float scale = 2.0f / p->batch / (p->n_nodes - p->first_output);
    Row seed;
    for (int i = 0; i < TILE; i++) seed[i / LANES][i % LANES] = scale * (first + i < p->batch);

    for (int node = p->n_nodes - 1; node >= p->n_inputs; node--) {
        Row value, bar = {0};
        FOR(k, WIDTH) value[k] = rows[node][k];
        for (int e = p->out_start[node + 1] - 1; e >= p->out_start[node]; e--) {
            Vector part = {0};
            FOR(k, WIDTH) {
                Vector reader = rows[p->target[e]][k];
                bar[k] += p->weight[e] * reader;
                part += value[k] * reader;
            }
            add_total(sums, edge_parts, e, part);
        }
        if (node < p->first_output) FOR(k, WIDTH) bar[k] *= 1 - value[k] * value[k];
        else FOR(k, WIDTH) bar[k] = seed[k] * value[k];
        Vector part = {0};
        FOR(k, WIDTH) part += rows[node][k] = bar[k];
        add_total(node_sums, node_parts, node - p->n_inputs, part);
    }
    for (int node = p->n_inputs - 1; node >= 0; node--) {
        Row value;
        FOR(k, WIDTH) value[k] = rows[node][k];
        for (int e = p->out_start[node + 1] - 1; e >= p->out_start[node]; e--) {
            Vector part = {0};
            FOR(k, WIDTH) part += value[k] * rows[p->target[e]][k];
            add_total(sums, edge_parts, e, part);
        }
    }
}

void gradient(const Problem *p) {
#pragma omp parallel num_threads(p->n_threads)
    {
#ifdef __SSE__
        unsigned mode = __builtin_ia32_stmxcsr();
        __builtin_ia32_ldmxcsr(mode | 0x8040); // subnormals are zero, as in XLA
#endif
        size_t thread = omp_get_thread_num(), n_threads = omp_get_num_threads();
        Row *rows = p->rows + thread * p->n_nodes;
        float *sums = p->sums + thread * p->stride;
        memset(sums, 0, p->stride * sizeof(float));
#pragma omp for
        for (int e = 0; e < p->n_edges; e++) p->in_weight[e] = p->weight[p->in_edge[e]];
#pragma omp for
        for (int first = 0; first < p->batch; first += TILE) {
            load(p, rows, first);
            forward(p, rows);
            backprop(p, rows, sums, first);
        }
        const float *node_sums = p->sums + (p->n_edges + 15) / 16 * 16;
#pragma omp for nowait
        for (int e = 0; e < p->n_edges; e++) {
            float sum = 0;
            for (size_t t = 0; t < n_threads; t++) sum += p->sums[t * p->stride + e];
            p->weight_bar[e] = sum;
        }
#pragma omp for nowait
        for (int i = 0; i < p->n_nodes - p->n_inputs; i++) {
            float sum = 0;
            for (size_t t = 0; t < n_threads; t++) sum += node_sums[t * p->stride + i];
            p->bias_bar[i] = sum;
        }
#ifdef __SSE__
        __builtin_ia32_ldmxcsr(mode);
#endif
    }
}
