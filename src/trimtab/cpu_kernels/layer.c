/* One decoding step through a layer of Llama's shape. From Python, the calls between its products would take a third
 * of the step. */

#include "kernels.h"

/* The addresses of a layer's weights, in this order. Biases and the heads' norms may be null. */
typedef struct {
    const float *first_norm, *opening, *opening_bias, *query_norm, *key_norm, *closing, *second_norm, *widening, *narrowing;
} Weights;

static void add_rows(float *to, const float *terms, long term_row, long rows, long width) {
    for (long i = 0; i < rows; i++)
        for (long j = 0, left = width; left > 0; j += LANES, left -= LANES)
            store(to + i * width + j, left, load(to + i * width + j, left, 0) + load(terms + i * term_row + j, left, 0));
}

/* Rotary positions (Su et al., 2021), with a pair's two members half a head apart. */
static void rotate(float *head, const float *cosines, const float *sines, long half) {
    for (long j = 0, left = half; left > 0; j += LANES, left -= LANES) {
        vec x = load(head + j, left, 0), y = load(head + half + j, left, 0);
        store(head + j, left, x * load(cosines + j, left, 0) - y * load(sines + j, left, 0));
        store(head + half + j, left, y * load(cosines + half + j, left, 0) + x * load(sines + half + j, left, 0));
    }
}

/* `hidden` [rows, size] is updated in place. A row of each of the two spare tensors holds any result of the layer. */
EXPORTED void decode_layer(float *hidden, float *spare, float *other, float *log_totals, const Weights *w, long size,
                           long inner, long heads, long key_heads, long width, double epsilon, const float *cosines,
                           const float *sines, CACHE) {
    long joined = (heads + 2 * key_heads) * width;
    normalize(spare, hidden, w->first_norm, rows, size, 0, epsilon, threads);
    packed_product(other, rows, joined, size, spare, w->opening, threads);
    if (w->opening_bias) add_rows(other, w->opening_bias, 0, rows, joined);
    float *query = other, *key = query + heads * width, *value = key + key_heads * width;
    for (long i = 0; i < rows; i++) {
        if (w->query_norm) {
            normalize(query + i * joined, query + i * joined, w->query_norm, heads, width, 0, epsilon, 1);
            normalize(key + i * joined, key + i * joined, w->key_norm, key_heads, width, 0, epsilon, 1);
        }
        for (long head = 0; head < heads + key_heads; head++)
            rotate(query + i * joined + head * width, cosines + i * width, sines + i * width, width / 2);
    }
    attend_cached(spare, log_totals, query, joined, width, key, joined, width, value, joined, width, heads, key_heads, width,
                  rows, prefixes, prefix_slots, prefix_tokens, lines, line_slots, line_tokens, places, window, scale, threads);
    packed_product(other, rows, size, heads * width, spare, w->closing, threads);
    add_rows(hidden, other, size, rows, size);

    normalize(spare, hidden, w->second_norm, rows, size, 0, epsilon, threads);
    packed_product(other, rows, 2 * inner, size, spare, w->widening, threads);
    gate(spare, other, 2 * inner, other + inner, 2 * inner, rows, inner, threads);
    packed_product(other, rows, size, inner, spare, w->narrowing, threads);
    add_rows(hidden, other, size, rows, size);
}
