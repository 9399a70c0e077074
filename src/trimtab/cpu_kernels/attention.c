/* Attention in blocks with an online softmax, as in FlashAttention-2 (Dao, 2023).
 *
 * Keys and values are read in place, through a branch's path. Query heads that share a KV head are computed together.
 */

#include "kernels.h"

enum { BLOCK_Q = 192, BLOCK_K = 192, MAX_HEAD_DIM = 256 };

typedef struct {
    const float *data;
    long token, head;
} Heads;

#define OF(name) ((Heads){name, name##_token, name##_head})

INLINE const float *at(Heads heads, long token, long head) { return heads.data + token * heads.token + head * heads.head; }

/* One head's keys and values. If they are `narrow`, they are rows of bfloat16 without gaps. */
typedef struct {
    const float *key, *value;
    long key_row, value_row;
    const long *path;
    bool narrow;
} Keys;

/* A thread's queries. Each attends to the keys from `first` up to `end`, and is at `index` in [tokens × heads].
 * `peak` is its highest score so far, `total` its sum of exponentials, and `sums` its unnormalized output. */
typedef struct {
    long count, width, row, first[BLOCK_Q], end[BLOCK_Q], index[BLOCK_Q];
    float softcap, peak[BLOCK_Q], total[BLOCK_Q];
    float queries[BLOCK_Q * MAX_HEAD_DIM] ALIGNED, sums[BLOCK_Q * MAX_HEAD_DIM], grad_out[BLOCK_Q * MAX_HEAD_DIM];
    float key_columns[MAX_HEAD_DIM * BLOCK_K], value_columns[MAX_HEAD_DIM * BLOCK_K], rows[BLOCK_K * MAX_HEAD_DIM];
    float weights[BLOCK_Q * BLOCK_K], dscores[BLOCK_Q * BLOCK_K];
} Work;

static _Thread_local Work own;

static Work *begin(long width, float softcap) {
    own.count = 0, own.softcap = softcap, own.width = width, own.row = round_up(width, LANES);
    return &own;
}

static void add_query(Work *w, const float *query, float scale, long index, long first, long end) {
    long i = w->count++;
    w->first[i] = max(0, first), w->end[i] = end, w->index[i] = index, w->peak[i] = -INFINITY, w->total[i] = 0;
    for (long j = 0; j < w->width; j += LANES) {
        *(vec *)(w->queries + i * w->row + j) = load(query + j, w->width - j, 0) * scale;
        *(vec *)(w->sums + i * w->row + j) = (vec){};
    }
}

typedef struct {
    long first, end;
} Span;

/* Return the range of keys that any of these queries attends to. */
INLINE Span seen_by(const Work *w, long start, long count) {
    Span span = {w->first[start], w->end[start]};
    for (long i = start; i < start + count; i++) span = (Span){min(span.first, w->first[i]), max(span.end, w->end[i])};
    return span;
}

INLINE void gather(typeof(copy_rows) copy, float *to, long to_row, const float *source, long row, const long *path,
                 long start, long count, long width) {
    copy(to, to_row, path ? source : source + start * row, row, path ? path + start : NULL, count, width);
}

INLINE ints is_seen(const Work *w, long i, long start) {
    return ((ints)IOTA >= (int)(w->first[i] - start)) & ((ints)IOTA < (int)(w->end[i] - start));
}

/* A soft cap of 0 means that there is none. */
INLINE vec capped(vec scores, float softcap) {
    if (!softcap) return scores;
    return softcap * vec_tanh(scores * (1 / softcap));
}

static const float *widen(float *to, const float *narrow, long start, long count) {
    const uint16_t *source = (const uint16_t *)narrow + start;
#pragma omp simd
    for (long i = 0; i < count; i++) {
        uint32_t bits = (uint32_t)source[i] << 16;
        memcpy(to + i, &bits, sizeof bits);
    }
    return to;
}

/* One step of the online softmax: turn scores into weights, and rescale the sums to the new highest score. */
INLINE void softmax_step(Work *w, long i, float *scores, long start, long n) {
    vec highest = splat(w->peak[i]), total = {};
    for (long j = 0; j < n; j += LANES) {
        *(vec *)(scores + j) = blend(is_seen(w, i, start + j), capped(*(vec *)(scores + j), w->softcap), splat(-INFINITY));
        highest = vec_max(highest, *(vec *)(scores + j));
    }
    float peak = reduce_max(highest), level = peak == -INFINITY ? 0 : peak;
    for (long j = 0; j < n; j += LANES) total += *(vec *)(scores + j) = vec_exp(*(vec *)(scores + j) - level);
    vec shrink = vec_exp(splat(w->peak[i] - level));
    for (long j = 0; j < w->row; j += LANES) *(vec *)(w->sums + i * w->row + j) *= shrink;
    w->peak[i] = peak, w->total[i] = w->total[i] * shrink[0] + reduce_sum(total);
}

static void attend_keys(Work *w, Keys keys) {
    Span all = seen_by(w, 0, w->count);
    for (long start = all.first; start < all.end; start += BLOCK_K) {
        long count = min(BLOCK_K, all.end - start), row = w->row;
        const float *key = keys.key, *value = keys.value, *values = w->rows;
        long first = start, value_row = row;
        if (keys.narrow) { /* Only the backward pass needs these two buffers otherwise. */
            key = widen(w->grad_out, key, start * w->width, count * w->width);
            value = widen(w->value_columns, value, start * w->width, count * w->width), first = 0;
        }
        gather(copy_as_columns, w->key_columns, BLOCK_K, key, keys.key_row, keys.path, first, count, w->width);
        if (!keys.path && row == w->width) values = value + first * keys.value_row, value_row = keys.value_row;
        else gather(copy_rows, w->rows, row, value, keys.value_row, keys.path, first, count, w->width);
        for (long i = 0; i < w->count; i += TILE_ROWS) {
            long m = min(TILE_ROWS, w->count - i);
            Span span = seen_by(w, i, m);
            long n = min(count, span.end - start);
            if (n <= 0 || span.first >= start + count) continue;
            Matrix queries = {w->queries + i * row, row, 1}, weights = {w->weights, BLOCK_K, 1};
            multiply(m, round_up(n, LANES), w->width, queries, w->key_columns, BLOCK_K, w->weights, BLOCK_K, false,
                     (Prefetch){});
            for (long r = 0; r < m; r++) softmax_step(w, i + r, w->weights + r * BLOCK_K, start, n);
            multiply(m, row, n, weights, values, value_row, w->sums + i * row, row, true, (Prefetch){});
        }
    }
}

static void put_sums(const Work *w, long i, float *to, float factor) {
    for (long j = 0; j < w->width; j += LANES)
        store(to + w->index[i] * w->width + j, w->width - j, *(vec *)(w->sums + i * w->row + j) * factor);
}

static void finish(const Work *w, float *output, float *lse) {
    for (long i = 0; i < w->count; i++) {
        put_sums(w, i, output, w->total[i] ? 1 / w->total[i] : 0);
        lse[w->index[i]] = w->peak[i] + logf(w->total[i]);
    }
}

/* `starts` and `path_starts` [branches + 1] split the queries and `paths` by branch. `lookahead` [queries] may be null. */
#define TREE                                                                                                           \
    HEADS(query), HEADS(key), HEADS(value), long heads, long kv_heads, long width, long branches, const int *starts,   \
        const int *path_starts, const long *paths, const long *lookahead, long window, double scale, double softcap,   \
        long threads

#define KEYS_OF(branch, head)                                                                                          \
    (Keys){at(OF(key), 0, head), at(OF(value), 0, head), key_token, value_token, paths + path_starts[branch]}

/* Load the queries of a branch's tokens from `first` on, as many as a block holds. */
#define LOAD_BLOCK(branch, head, first)                                                                                \
    load_block(OF(query), heads, heads / kv_heads, head, width, scale, softcap, first, starts[branch + 1],             \
             path_starts[branch + 1] - path_starts[branch], lookahead, window)

static Work *load_block(Heads query, long heads, long group, long key_head, long width, float scale, float softcap,
                        long first, long end, long path_length, const long *lookahead, long window) {
    Work *w = begin(width, softcap);
    for (long token = first; token < min(end, first + BLOCK_Q / group); token++)
        for (long head = key_head * group; head < (key_head + 1) * group; head++) {
            long own_end = path_length - (end - 1 - token);
            long seen_end = min(path_length, own_end + (lookahead ? lookahead[token] : 0));
            add_query(w, at(query, token, head), scale, token * heads + head, own_end - window, seen_end);
        }
    return w;
}

EXPORTED void attend_tree(float *output, float *lse, TREE) {
    long tokens = BLOCK_Q / (heads / kv_heads), blocks = 0;
    for (long branch = 0; branch < branches; branch++)
        blocks = max(blocks, ceil_div(starts[branch + 1] - starts[branch], tokens));
#pragma omp parallel for collapse(3) schedule(dynamic) num_threads(threads)
    for (long branch = 0; branch < branches; branch++)
        for (long head = 0; head < kv_heads; head++)
            for (long block = 0; block < blocks; block++) {
                Work *w = LOAD_BLOCK(branch, head, starts[branch] + block * tokens);
                if (!w->count) continue;
                attend_keys(w, KEYS_OF(branch, head));
                finish(w, output, lse);
            }
}

/* Here `peak` is a query's logsumexp, and `total` the dot product of its output and that output's gradient. */
static void attend_keys_backward(Work *w, Keys keys, float *grad_k, float *grad_v, long to_row) {
    Span all = seen_by(w, 0, w->count);
    for (long start = all.first; start < all.end; start += BLOCK_K) {
        long count = min(BLOCK_K, all.end - start), row = w->row, width = w->width;
        gather(copy_as_columns, w->key_columns, BLOCK_K, keys.key, keys.key_row, keys.path, start, count, width);
        gather(copy_as_columns, w->value_columns, BLOCK_K, keys.value, keys.value_row, keys.path, start, count, width);
        gather(copy_rows, w->rows, row, keys.key, keys.key_row, keys.path, start, count, width);
        for (long i = 0; i < w->count; i += TILE_ROWS) {
            long m = min(TILE_ROWS, w->count - i), n = max(0, min(count, seen_by(w, i, m).end - start));
            float *weights = w->weights + i * BLOCK_K, *dscores = w->dscores + i * BLOCK_K;
            Matrix queries = {w->queries + i * row, row, 1}, grad_out = {w->grad_out + i * row, row, 1};
            multiply(m, round_up(n, LANES), width, queries, w->key_columns, BLOCK_K, weights, BLOCK_K, false, (Prefetch){});
            multiply(m, round_up(n, LANES), width, grad_out, w->value_columns, BLOCK_K, dscores, BLOCK_K, false,
                     (Prefetch){});
            for (long r = 0; r < m; r++)
                for (long j = 0; j < count; j += LANES) {
                    vec *weight = (vec *)(weights + r * BLOCK_K + j), *dscore = (vec *)(dscores + r * BLOCK_K + j);
                    ints seen = is_seen(w, i + r, start + j);
                    vec score = capped(*weight, w->softcap), grad = *dscore - w->total[i + r];
                    if (w->softcap) grad *= 1 - score * score * (1 / (w->softcap * w->softcap));
                    *weight = vec_exp(blend(seen, score - w->peak[i + r], splat(-INFINITY)));
                    *dscore = *weight * blend(seen, grad, (vec){});
                }
            multiply(m, row, n, (Matrix){dscores, BLOCK_K, 1}, w->rows, row, w->sums + i * row, row, true, (Prefetch){});
        }
        Matrix weights = {w->weights, 1, BLOCK_K}, dscores = {w->dscores, 1, BLOCK_K};
        multiply(count, width, w->count, weights, w->grad_out, row, grad_v + start * to_row, to_row, true, (Prefetch){});
        multiply(count, width, w->count, dscores, w->queries, row, grad_k + start * to_row, to_row, true, (Prefetch){});
    }
}

/* `grad_k` and `grad_v` have a row for each entry of `paths`, so that no two threads add to the same one. */
EXPORTED void attend_tree_backward(float *grad_q, float *grad_k, float *grad_v, const float *grad_out,
                                   const float *output, const float *lse, TREE) {
#pragma omp parallel for collapse(2) schedule(dynamic) num_threads(threads)
    for (long branch = 0; branch < branches; branch++)
        for (long head = 0; head < kv_heads; head++) {
            long to_row = kv_heads * width, offset = path_starts[branch] * to_row + head * width;
            for (long first = starts[branch]; first < starts[branch + 1]; first += BLOCK_Q / (heads / kv_heads)) {
                Work *w = LOAD_BLOCK(branch, head, first);
                copy_rows(w->grad_out, w->row, grad_out, width, w->index, w->count, width);
                for (long i = 0; i < w->count; i++) {
                    vec total = {};
                    for (long j = 0; j < width; j += LANES)
                        total += *(vec *)(w->grad_out + i * w->row + j) *
                                 load(output + w->index[i] * width + j, width - j, 0);
                    w->peak[i] = lse[w->index[i]], w->total[i] = reduce_sum(total);
                }
                attend_keys_backward(w, KEYS_OF(branch, head), grad_k + offset, grad_v + offset, to_row);
                for (long i = 0; i < w->count; i++) put_sums(w, i, grad_q, scale);
            }
        }
}

INLINE Keys cached_keys(const float *store, bool narrow, long slots, long kv_heads, long tokens, long width, long slot,
                        long head) {
    long head_bytes = tokens * width * (narrow ? 2 : 4);
    const char *key = (const char *)store + (slot * kv_heads + head) * head_bytes;
    return (Keys){(const float *)key, (const float *)(key + slots * kv_heads * head_bytes), width, width, NULL, narrow};
}

/* A row for a narrow cache was widened from bfloat16, so cutting its lower bits rounds nothing. */
static void append_row(const float *rows, bool narrow, long index, const float *row, long width) {
    if (!narrow) memcpy((float *)rows + index * width, row, width * sizeof(float));
    for (long j = 0; narrow && j < width; j++) {
        uint32_t bits;
        memcpy(&bits, row + j, sizeof bits);
        ((uint16_t *)rows)[index * width + j] = bits >> 16;
    }
}

/* One decoding step. Sequences that share a prefix attend to it together, and then each attends to its own tokens. */
EXPORTED void attend_cached(float *output, float *lse, HEADS(query), HEADS(key), HEADS(value), long heads,
                            long kv_heads, long width, CACHE) {
    const long *prefix_of = metadata, *prefix_lengths = metadata + batch, *cached = metadata + 2 * batch;
    long group = heads / kv_heads;
#pragma omp parallel num_threads(threads)
    {
#pragma omp for collapse(2) schedule(dynamic)
        for (long slot = 0; slot < prefix_slots; slot++)
            for (long head = 0; head < kv_heads; head++)
                for (long seq = 0; seq < batch;) {
                    Work *w = begin(width, softcap);
                    for (; seq < batch && w->count + group <= BLOCK_Q; seq++)
                        for (long h = head * group; prefix_of[seq] == slot && h < (head + 1) * group; h++) {
                            long length = prefix_lengths[seq], first = length + cached[seq] + 1 - window;
                            add_query(w, at(OF(query), seq, h), scale, seq * heads + h, first, length);
                        }
                    if (!w->count) continue;
                    attend_keys(w, cached_keys(prefixes, is_narrow, prefix_slots, kv_heads, prefix_tokens, width, slot, head));
                    finish(w, output, lse);
                }
#pragma omp for collapse(2) schedule(dynamic)
        for (long seq = 0; seq < batch; seq++)
            for (long head = 0; head < kv_heads; head++) {
                Keys keys = cached_keys(seqs, is_narrow, seq_slots, kv_heads, seq_tokens, width, seq, head);
                append_row(keys.key, is_narrow, cached[seq], at(OF(key), seq, head), width);
                append_row(keys.value, is_narrow, cached[seq], at(OF(value), seq, head), width);
                Work *w = begin(width, softcap);
                for (long h = head * group, i = 0; i < group; h++, i++) {
                    add_query(w, at(OF(query), seq, h), scale, seq * heads + h, cached[seq] + 1 - window, cached[seq] + 1);
                    w->peak[i] = lse[w->index[i]], w->total[i] = 1;
                }
                copy_rows(w->sums, w->row, output, width, w->index, group, width);
                attend_keys(w, keys);
                finish(w, output, lse);
            }
    }
}
