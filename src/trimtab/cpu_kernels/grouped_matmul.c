/* The matmuls of a mixture of experts, in which each group of consecutive rows has a matrix of its own.
 *
 * Packing a matrix costs more than multiplying a few rows by it, so a small group reads its matrix where it lies. The
 * order of a sum therefore depends on the size of its group, but not on the number of threads.
 */

#include "matmul.h"

enum { DOT_ROWS = TILE_ROWS / 2, DOT_COLUMNS = 4, FEW_ROWS = 3 * TILE_ROWS };

/* Dot products of rows of a with columns of b, which are both contiguous. `rows` is a constant. */
INLINE void dot_tile(const int rows, long n, long k, Matrix a, Matrix b, float *c, long c_row, bool add, long ahead) {
    vec sums[DOT_ROWS][DOT_COLUMNS] = {};
    const float *columns[DOT_COLUMNS];
    UNROLLED for (int j = 0; j < DOT_COLUMNS; j++) columns[j] = from(b, 0, min(j, n - 1)).data;
    long d = 0;
    for (; d + LANES <= k; d += LANES)
        UNROLLED for (int j = 0; j < DOT_COLUMNS; j++) {
            __builtin_prefetch(columns[j] + d + ahead, 0, 2);
            vec column = *(const vec *)(columns[j] + d);
            UNROLLED for (int i = 0; i < rows; i++) sums[i][j] += *(const vec *)(a.data + i * a.row + d) * column;
        }
    float totals[DOT_ROWS][DOT_COLUMNS];
    UNROLLED for (int i = 0; i < rows; i++) UNROLLED for (int j = 0; j < DOT_COLUMNS; j++)
        totals[i][j] = reduce_sum(sums[i][j]);
    for (long i = 0; i < rows; i++)
        for (long j = 0; j < n; j++) {
            float total = totals[i][j];
            for (long rest = d; rest < k; rest++) total += a.data[i * a.row + rest] * columns[j][rest];
            c[i * c_row + j] = add ? c[i * c_row + j] + total : total;
        }
}

static void multiply_by_dots(long m, long n, Term term, float *c, long c_row, bool add) {
    for (long j = 0; j < n; j += DOT_COLUMNS)
        for (long i = 0; i < m; i += DOT_ROWS) {
            long rows = min(DOT_ROWS, m - i), columns = min(DOT_COLUMNS, n - j);
            long ahead = 2 * DOT_COLUMNS * term.right.column;
            Matrix a = from(term.left, i, 0), b = from(term.right, 0, j);
            UNROLLED for (int count = 1; count <= DOT_ROWS; count++)
                if (rows == count) dot_tile(count, columns, term.depth, a, b, c + i * c_row + j, c_row, add, ahead);
        }
}

/* c [m, n] = main + extra, or with `add`, +=. */
static void multiply_group(long m, long n, Term main, Term extra, float *c, long c_row, bool add) {
    if (main.left.column == 1 && main.right.row == 1 && (m <= FEW_ROWS || n <= LANES))
        multiply_by_dots(m, n, main, c, c_row, add);
    else if (main.right.column == 1 && m <= TILE_ROWS && n % LANES == 0)
        multiply_by_rows(m, n, main, c, c_row, add);
    else
        return multiply_block(m, n, main, extra, c, c_row, add);
    if (extra.depth) multiply_group(m, n, extra, (Term){extra.left, extra.right, 0}, c, c_row, true);
}

/* The columns are cut into slabs, each of which fits in one core's cache once it is packed. */
INLINE long count_slabs(long n) { return ceil_div(ceil_div(n, PANEL), block_panels(MAX_DEPTH)); }
INLINE long slab_start(long slab, long n) { return min(n, ceil_div(n, PANEL) * slab / count_slabs(n) * PANEL); }

#define STACK(name) const float *name, long name##_group, long name##_row, long name##_column
#define OF_GROUP(name, group) (Matrix){name + group * name##_group, name##_row, name##_column}

/* c [rows of g, n] = a [rows of g, k] · b [g, k, n] + x [rows of g, r] · y [g, r, n]. Group g ends at row ends[g]. */
EXPORTED void grouped_matmul(float *c, const long *ends, long groups, long n, long k, const float *a, STACK(b), long r,
                             const float *x, STACK(y), long threads) {
    long slabs = count_slabs(n);
#pragma omp parallel for collapse(2) schedule(dynamic) num_threads(ends[groups - 1] * n * k < MIN_PARALLEL_WORK / 8 ? 1 : threads)
    for (long g = 0; g < groups; g++)
        for (long slab = 0; slab < slabs; slab++) {
            long i = g ? ends[g - 1] : 0, j = slab_start(slab, n);
            Term main = {{a + i * k, k, 1}, from(OF_GROUP(b, g), 0, j), k};
            Term extra = {{x + i * r, r, 1}, from(OF_GROUP(y, g), 0, j), r};
            if (ends[g] > i) multiply_group(ends[g] - i, slab_start(slab + 1, n) - j, main, extra, c + i * n + j, n, false);
        }
}

/* c [g, m, n] = a [rows of g, m]ᵀ · b [rows of g, n], which is zero for a group without rows. */
EXPORTED void grouped_outer(float *c, const long *ends, long groups, long m, long n, const float *a, const float *b,
                            long threads) {
    long slabs = count_slabs(n);
#pragma omp parallel for collapse(2) schedule(dynamic) num_threads(ends[groups - 1] * m * n < MIN_PARALLEL_WORK / 8 ? 1 : threads)
    for (long g = 0; g < groups; g++)
        for (long slab = 0; slab < slabs; slab++) {
            long i = g ? ends[g - 1] : 0, j = slab_start(slab, n), columns = slab_start(slab + 1, n) - j;
            Term term = {{a + i * m, 1, m}, {b + i * n + j, n, 1}, ends[g] - i};
            float *to = c + g * m * n + j;
            if (term.depth) multiply_group(m, columns, term, (Term){term.left, term.right, 0}, to, n, false);
            else for (long row = 0; row < m; row++) memset(to + row * n, 0, columns * sizeof(float));
        }
}
