/* The kernels that decode_layer.c is built from. */

#pragma once
#include "vectors.h"

/* A tensor [tokens, heads, head_dim], with its first two strides. */
#define HEADS(name) const float *name, long name##_token, long name##_head

/* One layer's KV cache, as `kv_cache_arguments` in attention.py describes it. */
#define CACHE                                                                                                          \
    long batch, const float *prefixes, long prefix_slots, long prefix_tokens, float *seqs, long seq_slots,             \
        long seq_tokens, long is_narrow, const long *metadata, long window, double scale, double softcap, long threads

/* The panels of a linear layer, as `PackedLinear` in ops.py describes them. The rank is 0 without LoRA. */
typedef struct {
    long inputs, outputs, rank, is_narrow;
    const float *weight, *lora_a, *lora_b;
} PackedLinear;

EXPORTED void attend_cached(float *output, float *lse, HEADS(query), HEADS(key), HEADS(value), long heads,
                            long kv_heads, long width, CACHE);
EXPORTED void packed_linear(float *c, float *low_rank, long m, const float *a, const PackedLinear *layer, long threads);
EXPORTED void rms_norm(float *y, const float *x, const float *weight, long rows, long width, double offset,
                        double epsilon, long threads);
EXPORTED void rope(float *y, HEADS(x), const float *cosines, const float *sines, long table_row, long tokens, long heads,
                   long width, long half, double direction, long threads);
EXPORTED void swiglu(float *y, const float *gates, long gate_row, const float *ups, long up_row, long rows, long width,
                   long threads);
