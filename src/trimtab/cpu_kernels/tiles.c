/* Matmuls and copies of blocks that are small enough for one core's caches. */

#include "vectors.h"

/* With constant `rows` and `vectors`, the sums stay in registers. */
INLINE void tile(const int rows, const int vectors, const bool narrow, long n, long k, Matrix a, const float *b,
                 long b_row, float *c, long c_row, bool add, Prefetch ahead) {
    vec sums[TILE_ROWS][3];
    UNROLLED for (int i = 0; i < rows; i++) UNROLLED for (int v = 0; v < vectors; v++) {
        sums[i][v] = (vec){};
        __builtin_prefetch(c + i * c_row + v * LANES, 1);
    }
    for (; k; k -= 1 + narrow, b += b_row, ahead.next += ahead.step) {
        /* The fewer the rows, the more of the time is spent waiting for memory. */
        UNROLLED for (int line = 0; line < vectors * LANES / 16 + (LANES < 16); line++)
            __builtin_prefetch(ahead.next + 64 * line, 0, 2);
        UNROLLED for (int half = 0; half <= narrow; half++, a.data += a.column) {
            vec terms[3];
            UNROLLED for (int v = 0; v < vectors; v++) {
                words loaded = *(const words *)(b + v * LANES);
                if (narrow && half) loaded &= 0xFFFF0000;
                if (narrow && !half) loaded <<= 16;
                terms[v] = (vec)loaded;
            }
            UNROLLED for (int i = 0; i < rows; i++) {
                vec factor = splat(a.data[i * a.row]);
                UNROLLED for (int v = 0; v < vectors; v++) sums[i][v] += factor * terms[v];
            }
            /* Without this, the compiler holds both halves in registers, and spills the sums. */
            if (narrow) __asm__("" : "+r"(b));
        }
    }
    if (n == vectors * LANES) {
        UNROLLED for (int i = 0; i < rows; i++) UNROLLED for (int v = 0; v < vectors; v++) {
            vec *to = (vec *)(c + i * c_row + v * LANES);
            if (add) sums[i][v] += *to;
            *to = sums[i][v];
        }
        return;
    }
    float whole[TILE_ROWS][PANEL];
    UNROLLED for (int i = 0; i < rows; i++) UNROLLED for (int v = 0; v < vectors; v++)
        *(vec *)&whole[i][v * LANES] = sums[i][v];
    for (long i = 0; i < rows; i++)
        for (long j = 0; j < n; j++) c[i * c_row + j] = add ? c[i * c_row + j] + whole[i][j] : whole[i][j];
}

typedef void Tile(long n, long k, const Matrix *a, const float *b, long b_row, float *c, long c_row, bool add, Prefetch);

#define DEFINE(rows, vectors, narrow)                                                                                  \
    static void tile_##rows##_##vectors##_##narrow(long n, long k, const Matrix *a, const float *b, long b_row,        \
                                                   float *c, long c_row, bool add, Prefetch ahead) {                   \
        tile(rows, vectors, narrow, n, k, *a, b, b_row, c, c_row, add, ahead);                                         \
    }
#define NAME(rows, vectors, narrow) tile_##rows##_##vectors##_##narrow,
#define WIDTHS(each, rows) each(rows, 1, 0) each(rows, 2, 0) each(rows, 3, 0) each(rows, 3, 1)
#define UP_TO_4(each) WIDTHS(each, 1) WIDTHS(each, 2) WIDTHS(each, 3) WIDTHS(each, 4)
#if defined(__AVX512F__) || defined(__aarch64__)
#define SHAPES(each) UP_TO_4(each) WIDTHS(each, 5) WIDTHS(each, 6) WIDTHS(each, 7) WIDTHS(each, 8)
#else
#define SHAPES UP_TO_4
#endif

SHAPES(DEFINE)
static Tile *const TILES[] = {SHAPES(NAME)};

INLINE void multiply_tiles(const bool narrow, long m, long n, long k, Matrix a, const float *b, long b_row, float *c,
                           long c_row, bool add, Prefetch ahead) {
    if (!ahead.step) ahead.next = (const char *)b; /* Prefetching a null address is slow. */
    for (long i = 0; i < m; i += TILE_ROWS)
        for (long j = 0; j < n; j += PANEL, ahead.next += (k >> narrow) * ahead.step) {
            long rows = min(TILE_ROWS, m - i), columns = min(PANEL, n - j);
            Matrix left = from(a, i, 0);
            Tile *shaped = TILES[4 * (rows - 1) + (narrow ? 3 : ceil_div(columns, LANES) - 1)];
            shaped(columns, k, &left, b + j, b_row, c + i * c_row + j, c_row, add, ahead);
        }
}

void multiply(long m, long n, long k, Matrix a, const float *b, long b_row, float *c, long c_row, bool add, Prefetch ahead) {
    multiply_tiles(false, m, n, k, a, b, b_row, c, c_row, add, ahead);
}

void multiply_narrow(long m, long n, long k, Matrix a, const float *b, long b_row, float *c, long c_row, bool add,
                     Prefetch ahead) {
    multiply_tiles(true, m, n, k, a, b, b_row, c, c_row, add, ahead);
}

void copy_rows(float *to, long to_row, const float *source, long row, const long *indices, long count, long width) {
    for (long i = 0; i < count; i++) {
        const float *line = source + (indices ? indices[i] : i) * row;
        for (long j = 0; j < width; j += LANES) *(vec *)(to + i * to_row + j) = load(line + j, width - j, 0);
    }
}

/* Transpose a square by interleaving its two halves, log2(LANES) times. */
INLINE void transpose(vec square[LANES]) {
    const ints lane = IOTA, low = lane / 2 + lane % 2 * LANES, high = low + LANES / 2;
    UNROLLED for (int round = 1; round < LANES; round *= 2) {
        vec mixed[LANES];
        UNROLLED for (int i = 0; i < LANES / 2; i++) {
            mixed[2 * i] = shuffle(square[i], square[i + LANES / 2], low);
            mixed[2 * i + 1] = shuffle(square[i], square[i + LANES / 2], high);
        }
        UNROLLED for (int i = 0; i < LANES; i++) square[i] = mixed[i];
    }
}

void copy_as_columns(float *to, long to_row, const float *source, long row, const long *indices, long count, long width) {
    for (long i = 0; i < count; i += LANES) {
        const float *lines[LANES];
        for (int l = 0; l < LANES; l++) {
            long number = min(i + l, count - 1);
            lines[l] = source + (indices ? indices[number] : number) * row;
        }
        ints real = (ints)IOTA < (int)min(LANES, count - i);
        long j = 0;
        for (; j + LANES <= width; j += LANES) {
            vec square[LANES];
            UNROLLED for (int l = 0; l < LANES; l++) {
                square[l] = *(const vec *)(lines[l] + j);
                __builtin_prefetch(lines[l] + LANES * row + j, 0, 2);
            }
            transpose(square);
            UNROLLED for (int l = 0; l < LANES; l++) *(vec *)(to + (j + l) * to_row + i) = blend(real, square[l], (vec){});
        }
        for (; j < width; j++)
            for (int l = 0; l < LANES; l++) to[j * to_row + i + l] = real[l] ? lines[l][j] : 0;
    }
}
