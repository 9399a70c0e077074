/* The kernels that decode_layer.c is built from. */

#pragma once
#include "vectors.h"

/* A tensor [tokens, heads, head_dim], with its first two strides. */
#define HEADS(name) const float *name, long name##_token, long name##_head

/* One layer's KV cache, as `kv_cache_arguments` in attention.py describes it. */
#define CACHE                                                                                                          \
    long batch, const float *prefixes, long prefix_slots, long prefix_tokens, float *seqs, long seq_slots,             \
        long seq_tokens, const long *metadata, long window, double scale, long threads

EXPORTED void attend_cached(float *output, float *lse, HEADS(query), HEADS(key), HEADS(value), long heads,
                            long kv_heads, long width, CACHE);
EXPORTED void packed_matmul(float *c, long m, long n, long k, const float *a, const float *panels, long threads);
EXPORTED void rms_norm(float *y, const float *x, const float *weight, long rows, long width, double offset,
                        double epsilon, long threads);
EXPORTED void swiglu(float *y, const float *gates, long gate_row, const float *ups, long up_row, long rows, long width,
                   long threads);
