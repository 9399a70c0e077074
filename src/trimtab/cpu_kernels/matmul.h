/* The parts of matmul.c that grouped_matmul.c and packed_linear.c are built from. */

#pragma once
#include "kernels.h"

enum { MAX_DEPTH = 640, MIN_PARALLEL_WORK = 1 << 18 };

/* The product of left [m, depth] and right [depth, n]. */
typedef struct {
    Matrix left, right;
    long depth;
} Term;

/* Return how many panels of this depth one thread packs at a time. */
long block_panels(long depth);

/* Return the depth of the equal slices into which an inner dimension is cut. */
INLINE long even_depth(long k) { return round_up(ceil_div(k, ceil_div(k, MAX_DEPTH)), LANES); }

/* c [m, n] = main + extra on one thread, or with `add`, +=. n must fit in `block_panels`. */
void multiply_block(long m, long n, Term main, Term extra, float *c, long c_row, bool add);

/* The same for one product with few rows. The right operand's rows are contiguous, and are read where they lie. */
void multiply_by_rows(long m, long n, Term term, float *c, long c_row, bool add);

/* Copy b [k, n] into panels that are `depth` rows apart. One of its strides must be 1. */
void pack(float *panels, long depth, Matrix b, long k, long n);

#define MATRIX(name) const float *name, long name##_row, long name##_column
#define OF(name) {name, name##_row, name##_column}
