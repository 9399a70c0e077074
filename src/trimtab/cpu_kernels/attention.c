/* Attention a block at a time with a running softmax, as in FlashAttention-2 (Dao, 2023).
 *
 * Keys and values are read where they lie, through a branch's path. The query heads that share a key head go together.
 */

#include "kernels.h"

enum { CHUNK = 192, KEYS = 192, WIDEST = 256 };

typedef struct {
    const float *data;
    long token, head;
} Heads;

#define OF(name) ((Heads){name, name##_token, name##_head})

INLINE const float *at(Heads heads, long token, long head) { return heads.data + token * heads.token + head * heads.head; }

/* One head's keys and values. */
typedef struct {
    const float *key, *value;
    long key_row, value_row;
    const long *path;
} Keys;

/* A thread's queries. Each sees the keys from `first` up to `end`, and has the place `index` in [tokens × heads]. */
typedef struct {
    long count, width, row, first[CHUNK], end[CHUNK], index[CHUNK];
    float peak[CHUNK], total[CHUNK];
    float queries[CHUNK * WIDEST] ALIGNED, sums[CHUNK * WIDEST], upstream[CHUNK * WIDEST];
    float key_columns[WIDEST * KEYS], value_columns[WIDEST * KEYS], rows[KEYS * WIDEST];
    float weights[CHUNK * KEYS], slopes[CHUNK * KEYS];
} Work;

static _Thread_local Work own;

static Work *begin(long width) {
    own.count = 0, own.width = width, own.row = rounded_up(width, LANES);
    return &own;
}

static void add_query(Work *w, const float *query, float scale, long index, long first, long end) {
    long i = w->count++;
    w->first[i] = most(0, first), w->end[i] = end, w->index[i] = index, w->peak[i] = -INFINITY, w->total[i] = 0;
    for (long j = 0; j < w->width; j += LANES) {
        *(vec *)(w->queries + i * w->row + j) = load(query + j, w->width - j, 0) * scale;
        *(vec *)(w->sums + i * w->row + j) = (vec){};
    }
}

typedef struct {
    long first, end;
} Span;

/* The keys that any of these queries sees. */
INLINE Span seen_by(const Work *w, long start, long count) {
    Span span = {w->first[start], w->end[start]};
    for (long i = start; i < start + count; i++) span = (Span){least(span.first, w->first[i]), most(span.end, w->end[i])};
    return span;
}

INLINE void take(typeof(copy_rows) copy, float *to, long to_row, const float *source, long row, const long *path,
                 long start, long count, long width) {
    copy(to, to_row, path ? source : source + start * row, row, path ? path + start : NULL, count, width);
}

INLINE ints is_seen(const Work *w, long i, long start) {
    return ((ints)COUNTING >= (int)(w->first[i] - start)) & ((ints)COUNTING < (int)(w->end[i] - start));
}

/* Scores become weights, on the scale of the highest score so far. */
INLINE void weigh(Work *w, long i, float *scores, long start, long n) {
    vec highest = spread(w->peak[i]), total = {};
    for (long j = 0; j < n; j += LANES) {
        *(vec *)(scores + j) = choose(is_seen(w, i, start + j), *(vec *)(scores + j), spread(-INFINITY));
        highest = larger(highest, *(vec *)(scores + j));
    }
    float peak = largest_of(highest), level = peak == -INFINITY ? 0 : peak;
    for (long j = 0; j < n; j += LANES) total += *(vec *)(scores + j) = exponential(*(vec *)(scores + j) - level);
    vec shrink = exponential(spread(w->peak[i] - level));
    for (long j = 0; j < w->row; j += LANES) *(vec *)(w->sums + i * w->row + j) *= shrink;
    w->peak[i] = peak, w->total[i] = w->total[i] * shrink[0] + sum_of(total);
}

static void absorb(Work *w, Keys keys) {
    Span all = seen_by(w, 0, w->count);
    for (long start = all.first; start < all.end; start += KEYS) {
        long count = least(KEYS, all.end - start), row = w->row;
        take(copy_as_columns, w->key_columns, KEYS, keys.key, keys.key_row, keys.path, start, count, w->width);
        take(copy_rows, w->rows, row, keys.value, keys.value_row, keys.path, start, count, w->width);
        for (long i = 0; i < w->count; i += TILE_ROWS) {
            long m = least(TILE_ROWS, w->count - i);
            Span span = seen_by(w, i, m);
            long n = least(count, span.end - start);
            if (n <= 0 || span.first >= start + count) continue;
            Matrix queries = {w->queries + i * row, row, 1}, weights = {w->weights, KEYS, 1};
            multiply(m, rounded_up(n, LANES), w->width, queries, w->key_columns, KEYS, w->weights, KEYS, false, (Ahead){});
            for (long r = 0; r < m; r++) weigh(w, i + r, w->weights + r * KEYS, start, n);
            multiply(m, row, n, weights, w->rows, row, w->sums + i * row, row, true, (Ahead){});
        }
    }
}

static void put_sums(const Work *w, long i, float *to, float factor) {
    for (long j = 0; j < w->width; j += LANES)
        store(to + w->index[i] * w->width + j, w->width - j, *(vec *)(w->sums + i * w->row + j) * factor);
}

static void finish(const Work *w, float *output, float *log_totals) {
    for (long i = 0; i < w->count; i++) {
        put_sums(w, i, output, w->total[i] ? 1 / w->total[i] : 0);
        log_totals[w->index[i]] = w->peak[i] + logf(w->total[i]);
    }
}

/* `starts` and `path_starts` [branches + 1] cut the queries and `paths`. `ahead` [queries] may be null. */
#define TREE                                                                                                           \
    HEADS(query), HEADS(key), HEADS(value), long heads, long key_heads, long width, long branches, const int *starts,  \
        const int *path_starts, const long *paths, const long *ahead, long window, double scale, long threads

#define KEYS_OF(branch, head)                                                                                          \
    (Keys){at(OF(key), 0, head), at(OF(value), 0, head), key_token, value_token, paths + path_starts[branch]}

/* The queries of a branch's tokens from `first` on, as many as a chunk holds. */
#define CHUNK_OF(branch, head, first)                                                                                  \
    chunk_of(OF(query), heads, heads / key_heads, head, width, scale, first, starts[branch + 1],                       \
             path_starts[branch + 1] - path_starts[branch], ahead, window)

static Work *chunk_of(Heads query, long heads, long group, long key_head, long width, float scale, long first, long end,
                      long path_length, const long *ahead, long window) {
    Work *w = begin(width);
    for (long token = first; token < least(end, first + CHUNK / group); token++)
        for (long head = key_head * group; head < (key_head + 1) * group; head++) {
            long own_end = path_length - (end - 1 - token), seen_end = least(path_length, own_end + (ahead ? ahead[token] : 0));
            add_query(w, at(query, token, head), scale, token * heads + head, own_end - window, seen_end);
        }
    return w;
}

EXPORTED void attend_tree(float *output, float *log_totals, TREE) {
    long tokens = CHUNK / (heads / key_heads), chunks = 0;
    for (long branch = 0; branch < branches; branch++)
        chunks = most(chunks, parts_of(starts[branch + 1] - starts[branch], tokens));
#pragma omp parallel for collapse(3) schedule(dynamic) num_threads(threads)
    for (long branch = 0; branch < branches; branch++)
        for (long head = 0; head < key_heads; head++)
            for (long chunk = 0; chunk < chunks; chunk++) {
                Work *w = CHUNK_OF(branch, head, starts[branch] + chunk * tokens);
                if (!w->count) continue;
                absorb(w, KEYS_OF(branch, head));
                finish(w, output, log_totals);
            }
}

/* Here `peak` is a query's log total, and `total` the product of its output and that output's gradient. */
static void absorb_gradients(Work *w, Keys keys, float *to_keys, float *to_values, long to_row) {
    Span all = seen_by(w, 0, w->count);
    for (long start = all.first; start < all.end; start += KEYS) {
        long count = least(KEYS, all.end - start), row = w->row, width = w->width;
        take(copy_as_columns, w->key_columns, KEYS, keys.key, keys.key_row, keys.path, start, count, width);
        take(copy_as_columns, w->value_columns, KEYS, keys.value, keys.value_row, keys.path, start, count, width);
        take(copy_rows, w->rows, row, keys.key, keys.key_row, keys.path, start, count, width);
        for (long i = 0; i < w->count; i += TILE_ROWS) {
            long m = least(TILE_ROWS, w->count - i), n = most(0, least(count, seen_by(w, i, m).end - start));
            float *weights = w->weights + i * KEYS, *slopes = w->slopes + i * KEYS;
            Matrix queries = {w->queries + i * row, row, 1}, upstream = {w->upstream + i * row, row, 1};
            multiply(m, rounded_up(n, LANES), width, queries, w->key_columns, KEYS, weights, KEYS, false, (Ahead){});
            multiply(m, rounded_up(n, LANES), width, upstream, w->value_columns, KEYS, slopes, KEYS, false, (Ahead){});
            for (long r = 0; r < m; r++)
                for (long j = 0; j < count; j += LANES) {
                    vec *weight = (vec *)(weights + r * KEYS + j), *slope = (vec *)(slopes + r * KEYS + j);
                    ints seen = is_seen(w, i + r, start + j);
                    *weight = exponential(choose(seen, *weight - w->peak[i + r], spread(-INFINITY)));
                    *slope = *weight * choose(seen, *slope - w->total[i + r], (vec){});
                }
            multiply(m, row, n, (Matrix){slopes, KEYS, 1}, w->rows, row, w->sums + i * row, row, true, (Ahead){});
        }
        Matrix weights = {w->weights, 1, KEYS}, slopes = {w->slopes, 1, KEYS};
        multiply(count, width, w->count, weights, w->upstream, row, to_values + start * to_row, to_row, true, (Ahead){});
        multiply(count, width, w->count, slopes, w->queries, row, to_keys + start * to_row, to_row, true, (Ahead){});
    }
}

/* `to_keys` and `to_values` have a row for each entry of `paths`, so that no two threads add to the same one. */
EXPORTED void attend_tree_backward(float *to_queries, float *to_keys, float *to_values, const float *upstream,
                                   const float *output, const float *log_totals, TREE) {
#pragma omp parallel for collapse(2) schedule(dynamic) num_threads(threads)
    for (long branch = 0; branch < branches; branch++)
        for (long head = 0; head < key_heads; head++) {
            long to_row = key_heads * width, offset = path_starts[branch] * to_row + head * width;
            for (long first = starts[branch]; first < starts[branch + 1]; first += CHUNK / (heads / key_heads)) {
                Work *w = CHUNK_OF(branch, head, first);
                copy_rows(w->upstream, w->row, upstream, width, w->index, w->count, width);
                for (long i = 0; i < w->count; i++) {
                    vec total = {};
                    for (long j = 0; j < width; j += LANES)
                        total += *(vec *)(w->upstream + i * w->row + j) * load(output + w->index[i] * width + j, width - j, 0);
                    w->peak[i] = log_totals[w->index[i]], w->total[i] = sum_of(total);
                }
                absorb_gradients(w, KEYS_OF(branch, head), to_keys + offset, to_values + offset, to_row);
                for (long i = 0; i < w->count; i++) put_sums(w, i, to_queries, scale);
            }
        }
}

INLINE Keys stored(const float *store, long slots, long key_heads, long tokens, long width, long slot, long head) {
    const float *key = store + (slot * key_heads + head) * tokens * width;
    return (Keys){key, key + slots * key_heads * tokens * width, width, width, NULL};
}

/* One new token a row. The rows of a prefix attend to it together, and then each to its own tokens and the new one. */
EXPORTED void attend_cached(float *output, float *log_totals, HEADS(query), HEADS(key), HEADS(value), long heads,
                            long key_heads, long width, CACHE) {
    const long *prefix_of = places, *prefix_lengths = places + rows, *ages = places + 2 * rows;
    long group = heads / key_heads;
#pragma omp parallel num_threads(threads)
    {
#pragma omp for collapse(2) schedule(dynamic)
        for (long slot = 0; slot < prefix_slots; slot++)
            for (long head = 0; head < key_heads; head++)
                for (long row = 0; row < rows;) {
                    Work *w = begin(width);
                    for (; row < rows && w->count + group <= CHUNK; row++)
                        for (long h = head * group; prefix_of[row] == slot && h < (head + 1) * group; h++) {
                            long length = prefix_lengths[row];
                            add_query(w, at(OF(query), row, h), scale, row * heads + h, length + ages[row] + 1 - window, length);
                        }
                    if (w->count) absorb(w, stored(prefixes, prefix_slots, key_heads, prefix_tokens, width, slot, head));
                    finish(w, output, log_totals);
                }
#pragma omp for collapse(2) schedule(dynamic)
        for (long row = 0; row < rows; row++)
            for (long head = 0; head < key_heads; head++) {
                Keys keys = stored(lines, line_slots, key_heads, line_tokens, width, row, head);
                memcpy((float *)keys.key + ages[row] * width, at(OF(key), row, head), width * sizeof(float));
                memcpy((float *)keys.value + ages[row] * width, at(OF(value), row, head), width * sizeof(float));
                Work *w = begin(width);
                for (long h = head * group, i = 0; i < group; h++, i++) {
                    add_query(w, at(OF(query), row, h), scale, row * heads + h, ages[row] + 1 - window, ages[row] + 1);
                    w->peak[i] = log_totals[w->index[i]], w->total[i] = 1;
                }
                copy_rows(w->sums, w->row, output, width, w->index, group, width);
                absorb(w, keys);
                finish(w, output, log_totals);
            }
    }
}
