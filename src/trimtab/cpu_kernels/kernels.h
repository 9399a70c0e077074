/* The kernels that others are made of. */

#pragma once
#include "vectors.h"

/* [tokens, heads, width] */
#define HEADS(name) const float *name, long name##_token, long name##_head

/* A store is [2, slots, key heads, tokens, width]. `places` [3, rows] has each row's prefix, its length, and its age. */
#define CACHE                                                                                                          \
    long rows, const float *prefixes, long prefix_slots, long prefix_tokens, float *lines, long line_slots,            \
        long line_tokens, const long *places, long window, double scale, long threads

EXPORTED void attend_cached(float *output, float *log_totals, HEADS(query), HEADS(key), HEADS(value), long heads,
                            long key_heads, long width, CACHE);
EXPORTED void packed_product(float *c, long m, long n, long k, const float *a, const float *panels, long threads);
EXPORTED void normalize(float *y, const float *x, const float *weight, long rows, long width, double offset,
                        double epsilon, long threads);
EXPORTED void gate(float *y, const float *gates, long gate_row, const float *ups, long up_row, long rows, long width,
                   long threads);
