/* The parts of matmul.c that grouped_matmul.c is built from. */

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

/* c [m, n] = main + extra on one thread, or with `add`, +=. Unless they are `packed`, n must fit in `block_panels`. */
void multiply_block(long m, long n, Term main, Term extra, const float *packed, float *c, long c_row, bool add);
