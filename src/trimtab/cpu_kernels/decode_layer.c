/* One decoding step through a whole Llama-style decoder layer. If Python made the calls between its matmuls, they would
 * take a third of the step. */

#include "kernels.h"

/* The addresses of a layer's weights, in this order. The bias and the QK norms may be null. */
typedef struct {
    const float *input_norm, *qkv_proj, *qkv_bias, *q_norm, *k_norm, *o_proj, *mlp_norm, *gate_up_proj, *down_proj;
} Weights;

static void add_rows(float *to, const float *terms, long term_row, long rows, long width) {
    for (long i = 0; i < rows; i++)
        for (long j = 0, left = width; left > 0; j += LANES, left -= LANES)
            store(to + i * width + j, left, load(to + i * width + j, left, 0) + load(terms + i * term_row + j, left, 0));
}

/* Apply RoPE (Su et al., 2021), with the two members of each pair half a head apart. */
static void apply_rope(float *head, const float *cosines, const float *sines, long half) {
    for (long j = 0, left = half; left > 0; j += LANES, left -= LANES) {
        vec x = load(head + j, left, 0), y = load(head + half + j, left, 0);
        store(head + j, left, x * load(cosines + j, left, 0) - y * load(sines + j, left, 0));
        store(head + half + j, left, y * load(cosines + half + j, left, 0) + x * load(sines + half + j, left, 0));
    }
}

/* `hidden` [batch, size] is updated in place. `spare` and `other` are scratch, each large enough for any activation. */
EXPORTED void decode_layer(float *hidden, float *spare, float *other, float *lse, const Weights *w, long size,
                           long inner, long heads, long kv_heads, long width, double epsilon, const float *cosines,
                           const float *sines, CACHE) {
    long qkv_size = (heads + 2 * kv_heads) * width;
    rms_norm(spare, hidden, w->input_norm, batch, size, 0, epsilon, threads);
    packed_matmul(other, batch, qkv_size, size, spare, w->qkv_proj, threads);
    if (w->qkv_bias) add_rows(other, w->qkv_bias, 0, batch, qkv_size);
    float *query = other, *key = query + heads * width, *value = key + kv_heads * width;
    for (long i = 0; i < batch; i++) {
        if (w->q_norm) {
            rms_norm(query + i * qkv_size, query + i * qkv_size, w->q_norm, heads, width, 0, epsilon, 1);
            rms_norm(key + i * qkv_size, key + i * qkv_size, w->k_norm, kv_heads, width, 0, epsilon, 1);
        }
        for (long head = 0; head < heads + kv_heads; head++)
            apply_rope(query + i * qkv_size + head * width, cosines + i * width, sines + i * width, width / 2);
    }
    attend_cached(spare, lse, query, qkv_size, width, key, qkv_size, width, value, qkv_size, width, heads, kv_heads, width,
                  batch, prefixes, prefix_slots, prefix_tokens, seqs, seq_slots, seq_tokens, metadata, window, scale, threads);
    packed_matmul(other, batch, size, heads * width, spare, w->o_proj, threads);
    add_rows(hidden, other, size, batch, size);

    rms_norm(spare, hidden, w->mlp_norm, batch, size, 0, epsilon, threads);
    packed_matmul(other, batch, 2 * inner, size, spare, w->gate_up_proj, threads);
    swiglu(spare, other, 2 * inner, other + inner, 2 * inner, batch, inner, threads);
    packed_matmul(other, batch, size, inner, spare, w->down_proj, threads);
    add_rows(hidden, other, size, batch, size);
}
