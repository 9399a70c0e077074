/* One decoding step through a whole Llama-style decoder layer. If Python made the calls between its matmuls, they would
 * take a third of the step. */

#include "kernels.h"

/* A layer's weights, in this order. The bias and the QK norms may be null. */
typedef struct {
    const float *input_norm, *qkv_bias, *q_norm, *k_norm, *mlp_norm;
    PackedLinear qkv_proj, o_proj, gate_up_proj, down_proj;
} Weights;

static void add_rows(float *to, const float *terms, long term_row, long rows, long width) {
    for (long i = 0; i < rows; i++)
        for (long j = 0, left = width; left > 0; j += LANES, left -= LANES)
            store(to + i * width + j, left, load(to + i * width + j, left, 0) + load(terms + i * term_row + j, left, 0));
}

/* `hidden` [batch, size] is updated in place. The next four are scratch, each large enough for any activation. */
EXPORTED void decode_layer(float *hidden, float *spare, float *other, float *low_rank, float *lse, const Weights *w,
                           long heads, long kv_heads, long width, double epsilon, const float *cosines,
                           const float *sines, CACHE) {
    long size = w->qkv_proj.inputs, qkv_size = w->qkv_proj.outputs, inner = w->down_proj.inputs;
    rms_norm(spare, hidden, w->input_norm, batch, size, 0, epsilon, threads);
    packed_linear(other, low_rank, batch, spare, &w->qkv_proj, threads);
    if (w->qkv_bias) add_rows(other, w->qkv_bias, 0, batch, qkv_size);
    float *query = other, *key = query + heads * width, *value = key + kv_heads * width;
    for (long i = 0; i < batch; i++) {
        float *row = query + i * qkv_size;
        if (w->q_norm) {
            rms_norm(row, row, w->q_norm, heads, width, 0, epsilon, 1);
            rms_norm(key + i * qkv_size, key + i * qkv_size, w->k_norm, kv_heads, width, 0, epsilon, 1);
        }
        rope(row, row, 0, width, cosines + i * width, sines + i * width, 0, 1, heads + kv_heads, width, width / 2, 1, 1);
    }
    attend_cached(spare, lse, query, qkv_size, width, key, qkv_size, width, value, qkv_size, width, heads, kv_heads, width,
                  batch, prefixes, prefix_slots, prefix_tokens, seqs, seq_slots, seq_tokens, is_narrow, metadata, window,
                  scale, softcap, threads);
    packed_linear(other, low_rank, batch, spare, &w->o_proj, threads);
    add_rows(hidden, other, size, batch, size);

    rms_norm(spare, hidden, w->mlp_norm, batch, size, 0, epsilon, threads);
    packed_linear(other, low_rank, batch, spare, &w->gate_up_proj, threads);
    swiglu(spare, other, 2 * inner, other + inner, 2 * inner, batch, inner, threads);
    packed_linear(other, low_rank, batch, spare, &w->down_proj, threads);
    add_rows(hidden, other, size, batch, size);
}
