/* Matrix multiplication, blocked as in Goto and van de Geijn (2008).
 *
 * The right operand is cut into panels of PANEL columns, each stored row after row. An element's sum is always taken in
 * the same order, so a result does not depend on the number of threads or on what other rows there are.
 */

#include <unistd.h>

#include "matmul.h"

enum { BLOCK_FLOATS = 128 * 1024, STREAM_DEPTH = 16, FEW_ROWS = 32 };

static _Thread_local float block[BLOCK_FLOATS] ALIGNED, strip[TILE_ROWS * MAX_DEPTH] ALIGNED;

long block_panels(long depth) {
    static long cache_bytes;
#ifdef _SC_LEVEL2_CACHE_SIZE
    if (!cache_bytes) cache_bytes = max(sysconf(_SC_LEVEL2_CACHE_SIZE), 512 * 1024);
#else
    cache_bytes = 1024 * 1024;
#endif
    return max(1, min(BLOCK_FLOATS, cache_bytes / 2 / sizeof(float)) / (depth * PANEL));
}

void pack(float *panels, long depth, Matrix b, long k, long n) {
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
void multiply_block(long m, long n, Term main, Term extra, float *c, long c_row, bool add) {
    long k = main.depth + extra.depth, step = even_depth(k);
    for (long start = 0; start < k; start += step) {
        Term first = slice(main, start, step), second = slice(extra, start - main.depth, step);
        long depth = first.depth + second.depth;
        pack(block, depth, first.right, first.depth, n);
        pack(block + first.depth * PANEL, depth, second.right, second.depth, n);
        for (long i = 0; i < m; i += TILE_ROWS) {
            long rows = min(TILE_ROWS, m - i);
            Matrix a = from(first.left, i, 0);
            if (second.depth || a.column != 1) {
                copy_strip(strip, a, rows, first.depth);
                copy_strip(strip + first.depth, from(second.left, i, 0), rows, second.depth);
                a = (Matrix){strip, MAX_DEPTH, 1};
            }
            for (long j = 0, next = i + TILE_ROWS; j < n; j += PANEL, next += 2) {
                const float *b = block + j * depth;
                Prefetch ahead = {(const char *)from(first.left, next, 0).data, 2 * sizeof(float)};
                if (first.left.column != 1 || next >= min(m, i + 2 * TILE_ROWS)) ahead.step = 0;
                multiply(rows, min(PANEL, n - j), depth, a, b, PANEL, c + i * c_row + j, c_row, add || start, ahead);
            }
        }
    }
}

void multiply_by_rows(long m, long n, Term term, float *c, long c_row, bool add) {
    for (long start = 0; start < term.depth; start += STREAM_DEPTH)
        for (long j = 0; j < n; j += PANEL) {
            Matrix b = from(term.right, start, j);
            Prefetch ahead = {(const char *)from(b, STREAM_DEPTH, 0).data, b.row * sizeof(float)};
            long depth = min(STREAM_DEPTH, term.depth - start);
            for (long i = 0; i < m; i += TILE_ROWS, ahead.step = 0)
                multiply(min(TILE_ROWS, m - i), min(PANEL, n - j), depth, from(term.left, i, start), b.data, b.row,
                         c + i * c_row + j, c_row, add || start, ahead);
        }
}

/* c [m, n] = a [m, k] · b [k, n] + x [m, r] · y [r, n] */
EXPORTED void matmul(float *c, long m, long n, long k, MATRIX(a), MATRIX(b), long r, MATRIX(x), MATRIX(y), long threads) {
    Term main = {OF(a), OF(b), k}, extra = {OF(x), OF(y), r};
    long panels = ceil_div(n, PANEL), tiles = ceil_div(m, TILE_ROWS);
    threads = m * n * (k + r) < MIN_PARALLEL_WORK ? 1 : threads;
    /* This is the shape of a LoRA gradient, in which packing b would cost as much as the product. */
    bool streams = m <= FEW_ROWS && a_column != 1 && b_column == 1 && n % LANES == 0 && !r;
    long across = min(panels, streams ? threads : round_up(ceil_div(panels, block_panels(even_depth(k + r))), threads));
    long down = streams ? 1 : min(tiles, across % threads ? ceil_div(2 * threads, across) : 1);
#pragma omp parallel for collapse(2) schedule(dynamic) num_threads(threads)
    for (long across_index = 0; across_index < across; across_index++)
        for (long down_index = 0; down_index < down; down_index++) {
            long j = panels * across_index / across * PANEL, i = tiles * down_index / down * TILE_ROWS;
            long columns = min(n, panels * (across_index + 1) / across * PANEL) - j;
            long rows = min(m, tiles * (down_index + 1) / down * TILE_ROWS) - i;
            Term first = {from(main.left, i, 0), from(main.right, 0, j), k};
            Term second = {from(extra.left, i, 0), from(extra.right, 0, j), r};
            if (streams) multiply_by_rows(rows, columns, first, c + i * n + j, n, false);
            else multiply_block(rows, columns, first, second, c + i * n + j, n, false);
        }
}
