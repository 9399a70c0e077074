/* What the kernels share: the processor's widest vector, and the register tile that every matmul is built from. */

#pragma once
#include <math.h>
#include <stdbool.h>
#include <stdint.h>
#include <string.h>

/* A tile is TILE_ROWS × PANEL sums, which fill three quarters of the registers. */
#ifdef __AVX512F__
enum { LANES = 16, TILE_ROWS = 8 };
#define IOTA {0, 1, 2, 3, 4, 5, 6, 7, 8, 9, 10, 11, 12, 13, 14, 15}
#elif defined(__aarch64__)
enum { LANES = 4, TILE_ROWS = 8 };
#define IOTA {0, 1, 2, 3}
#else
enum { LANES = 8, TILE_ROWS = 4 };
#define IOTA {0, 1, 2, 3, 4, 5, 6, 7}
#endif
enum { PANEL = 3 * LANES };

#define INLINE static inline __attribute__((always_inline))
#define UNROLLED _Pragma("GCC unroll 16")
#define EXPORTED __attribute__((visibility("default")))
#define ALIGNED __attribute__((aligned(64)))

typedef float vec __attribute__((vector_size(4 * LANES), aligned(4), may_alias));
typedef int ints __attribute__((vector_size(4 * LANES)));
typedef unsigned words __attribute__((vector_size(4 * LANES), aligned(4), may_alias));

INLINE long min(long a, long b) { return a < b ? a : b; }
INLINE long max(long a, long b) { return a > b ? a : b; }
INLINE long ceil_div(long size, long part) { return (size + part - 1) / part; }
INLINE long round_up(long size, long part) { return ceil_div(size, part) * part; }

INLINE vec splat(float value) { return value - (vec){}; }
INLINE vec blend(ints mask, vec yes, vec no) { return (vec)((mask & (ints)yes) | (~mask & (ints)no)); }
INLINE vec vec_max(vec a, vec b) { return blend(a > b, a, b); }

/* Pick lanes of a and b, which are numbered one after the other. `lanes` must be known when this is compiled. */
INLINE vec shuffle(vec a, vec b, ints lanes) {
#ifdef __clang__
    vec picked;
    UNROLLED for (int i = 0; i < LANES; i++) picked[i] = lanes[i] < LANES ? a[lanes[i]] : b[lanes[i] - LANES];
    return picked;
#else
    return __builtin_shuffle(a, b, lanes);
#endif
}

/* A masked load and store, which touch only the first `count` floats. */
INLINE vec load(const float *from, long count, float padding) {
    if (count >= LANES) return *(const vec *)from;
    vec loaded = splat(padding);
    memcpy(&loaded, from, count * sizeof(float));
    return loaded;
}

INLINE void store(float *to, long count, vec value) {
    if (count >= LANES) *(vec *)to = value;
    else memcpy(to, &value, count * sizeof(float));
}

INLINE float reduce_sum(vec v) {
    UNROLLED for (int half = LANES / 2; half; half /= 2) v += shuffle(v, v, (ints)IOTA ^ half);
    return v[0];
}

INLINE float reduce_max(vec v) {
    UNROLLED for (int half = LANES / 2; half; half /= 2) v = vec_max(v, shuffle(v, v, (ints)IOTA ^ half));
    return v[0];
}

/* exp(x), as 2^n times the Taylor series of the rest. It is 0 below -87 and constant above 88, and NaN stays NaN. */
INLINE vec vec_exp(vec x) {
    ints vanishes = x < -87.0f;
    x = blend(x > 88.0f, splat(88.0f), blend(vanishes, (vec){}, x));
    const float rounder = 0x1.8p23f; /* Added to a float, it leaves the nearest integer in the lowest bits. */
    vec shifted = x * (float)M_LOG2E + rounder, n = shifted - rounder;
    vec rest = x - n * (float)M_LN2 - n * (float)(M_LN2 - (float)M_LN2), series = splat(1.0f / 5040);
    const float terms[] = {1.0f / 720, 1.0f / 120, 1.0f / 24, 1.0f / 6, 0.5f, 1, 1};
    UNROLLED for (int i = 0; i < 7; i++) series = series * rest + terms[i];
    return blend(vanishes, (vec){}, series * (vec)(((ints)shifted + 127) << 23));
}

INLINE vec vec_tanh(vec x) { return 1 - 2 / (vec_exp(2 * x) + 1); }

/* Element (i, j) is data[i * row + j * column]. */
typedef struct {
    const float *data;
    long row, column;
} Matrix;

INLINE Matrix from(Matrix m, long i, long j) { return (Matrix){m.data + i * m.row + j * m.column, m.row, m.column}; }

/* Memory to prefetch while a tile is computed: `step` bytes for each row of words that the tile reads. */
typedef struct {
    const char *next;
    long step;
} Prefetch;

/* c [m, n] = a [m, k] · b [k, n], or with `add`, +=. Rows of b must be readable to a whole number of vectors. */
void multiply(long m, long n, long k, Matrix a, const float *b, long b_row, float *c, long c_row, bool add, Prefetch ahead);

/* The same, where b is in bfloat16. Each of its words holds an even row's number, and above it the next row's. */
void multiply_narrow(long m, long n, long k, Matrix a, const float *b, long b_row, float *c, long c_row, bool add,
                     Prefetch ahead);

/* Copy rows of `source`, or those that `indices` lists, to rows or columns of `to`, zero-padded to a whole vector. */
void copy_rows(float *to, long to_row, const float *source, long row, const long *indices, long count, long width);
void copy_as_columns(float *to, long to_row, const float *source, long row, const long *indices, long count, long width);
