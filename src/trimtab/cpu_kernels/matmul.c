/* Matrix multiplication, blocked as in Goto and van de Geijn (2008).
 *
 * The right operand is cut into panels of PANEL columns, each stored row after row. An element's sum is always taken in
 * the same order, so a result does not depend on the number of threads or on what other rows there are.
 */

#include <unistd.h>

#include "matmul.h"

enum { BLOCK_FLOATS = 128 * 1024 };

static _Thread_local float block[BLOCK_FLOATS] ALIGNED, strip[TILE_ROWS * MAX_DEPTH] ALIGNED;

INLINE long even_depth(long k) { return round_up(ceil_div(k, ceil_div(k, MAX_DEPTH)), LANES); }

long block_panels(long depth) {
    static long cache_bytes;
    if (!cache_bytes) cache_bytes = max(sysconf(_SC_LEVEL2_CACHE_SIZE), 512 * 1024);
    return max(1, min(BLOCK_FLOATS, cache_bytes / 2 / sizeof(float)) / (depth * PANEL));
}

/* Copy b [k, n] into panels. One of its strides must be 1. */
static void pack(float *panels, long depth, Matrix b, long k, long n) {
    if (b.column != 1) {
        for (long j = 0; j < n; j += PANEL)
            copy_as_columns(panels + j * depth, PANEL, from(b, 0, j).data, b.column, NULL, min(PANEL, n - j), k);
        return;
    }
    for (long i = 0; i < k; i++)
        for (long j = 0; j < n; j += LANES) {
            __builtin_prefetch(from(b, i + 8, j).data, 0, 2);
            *(vec *)(panels + j / PANEL * PANEL * depth + i * PANEL + j % PANEL) = load(from(b, i, j).data, n - j, 0);
        }
}

static void copy_strip(float *to, Matrix a, long m, long k) {
    if (a.column == 1) {
        for (long i = 0; i < m; i++) memcpy(to + i * MAX_DEPTH, from(a, i, 0).data, k * sizeof(float));
        return;
    }
    for (long j = 0; j < k; j++)
        for (long i = 0; i < m; i++) to[i * MAX_DEPTH + j] = *from(a, i, j).data;
}

/* Return the part of a product that covers at most `depth` of its inner dimension, from `start`. */
INLINE Term slice(Term term, long start, long depth) {
    long first = max(0, start), count = max(0, min(term.depth, start + depth) - first);
    return (Term){from(term.left, 0, first), from(term.right, first, 0), count};
}

/* The two products are computed as one, of [main.left, extra.left] and [main.right; extra.right]. */
void multiply_block(long m, long n, Term main, Term extra, const float *packed, float *c, long c_row, bool add) {
    long k = main.depth + extra.depth, step = even_depth(k);
    for (long start = 0; start < k; start += step) {
        Term first = slice(main, start, step), second = slice(extra, start - main.depth, step);
        long depth = first.depth + second.depth;
        if (!packed) {
            pack(block, depth, first.right, first.depth, n);
            pack(block + first.depth * PANEL, depth, second.right, second.depth, n);
        }
        for (long i = 0; i < m; i += TILE_ROWS) {
            long rows = min(TILE_ROWS, m - i);
            Matrix a = from(first.left, i, 0);
            if (second.depth || a.column != 1) {
                copy_strip(strip, a, rows, first.depth);
                copy_strip(strip + first.depth, from(second.left, i, 0), rows, second.depth);
                a = (Matrix){strip, MAX_DEPTH, 1};
            }
            for (long j = 0, next = i + TILE_ROWS; j < n; j += PANEL, next += 2) {
                const float *b = packed ? packed + j * k + start * PANEL : block + j * depth;
                Prefetch ahead = {(const char *)from(first.left, next, 0).data, 2 * sizeof(float)};
                if (first.left.column != 1 || next >= min(m, i + 2 * TILE_ROWS)) ahead.step = 0;
                multiply(rows, min(PANEL, n - j), depth, a, b, PANEL, c + i * c_row + j, c_row, add || start, ahead);
            }
        }
    }
}

static void multiply_all(long m, long n, Term main, Term extra, const float *packed, float *c, bool add, long threads) {
    long k = main.depth + extra.depth, panels = ceil_div(n, PANEL), tiles = ceil_div(m, TILE_ROWS);
    threads = m * n * k < MIN_PARALLEL_WORK ? 1 : threads;
    long across = min(panels, round_up(ceil_div(panels, block_panels(even_depth(k))), threads));
    long down = min(tiles, across % threads ? ceil_div(2 * threads, across) : 1);
#pragma omp parallel for collapse(2) schedule(dynamic) num_threads(threads)
    for (long x = 0; x < across; x++)
        for (long y = 0; y < down; y++) {
            long j = panels * x / across * PANEL, columns = min(n, panels * (x + 1) / across * PANEL) - j;
            long i = tiles * y / down * TILE_ROWS, rows = min(m, tiles * (y + 1) / down * TILE_ROWS) - i;
            Term first = {from(main.left, i, 0), from(main.right, 0, j), main.depth};
            Term second = {from(extra.left, i, 0), from(extra.right, 0, j), extra.depth};
            multiply_block(rows, columns, first, second, packed ? packed + j * k : NULL, c + i * n + j, n, add);
        }
}

#define MATRIX(name) const float *name, long name##_row, long name##_column
#define OF(name) {name, name##_row, name##_column}

/* c [m, n] = a [m, k] · b [k, n] + x [m, r] · y [r, n] */
EXPORTED void matmul(float *c, long m, long n, long k, MATRIX(a), MATRIX(b), long r, MATRIX(x), MATRIX(y), long threads) {
    multiply_all(m, n, (Term){OF(a), OF(b), k}, (Term){OF(x), OF(y), r}, NULL, c, false, threads);
}

EXPORTED long panel_width(void) { return PANEL; }

EXPORTED void pack_panels(float *panels, long k, long n, MATRIX(b), long threads) {
#pragma omp parallel for num_threads(threads)
    for (long j = 0; j < n; j += PANEL) pack(panels + j * k, k, from((Matrix)OF(b), 0, j), k, min(PANEL, n - j));
}

/* c [m, n] = a [m, k] · panels. With few rows this is memory-bound, so the panels are prefetched in order. */
EXPORTED void packed_matmul(float *c, long m, long n, long k, const float *a, const float *panels, long threads) {
    Matrix left = {a, k, 1};
    if (m > 8 * TILE_ROWS) return multiply_all(m, n, (Term){left, {panels}, k}, (Term){left, left}, panels, c, false, threads);
    long step = even_depth(k), bytes = ceil_div(PANEL * sizeof(float), ceil_div(m, TILE_ROWS));
#pragma omp parallel for num_threads(m * n * k < MIN_PARALLEL_WORK / 8 ? 1 : threads)
    for (long j = 0; j < n; j += PANEL)
        for (long start = 0; start < k; start += step) {
            long depth = min(step, k - start), lead = m > TILE_ROWS ? depth : 32;
            const float *b = panels + j * k + start * PANEL;
            Prefetch ahead = {(const char *)(b + lead * PANEL), bytes};
            multiply(m, min(PANEL, n - j), depth, from(left, 0, start), b, PANEL, c + j, n, start, ahead);
        }
}
