/* A linear layer for decoding, whose weight has been packed into panels once.
 *
 * With few rows, a matmul mostly waits for its weight to arrive from memory. So a weight whose numbers are all exact in
 * bfloat16, as those of most checkpoints are, is packed in that form and widened in registers. Nothing is rounded.
 */

#include "matmul.h"

enum { ROW_CHUNK = 128 };

EXPORTED long panel_width(void) { return PANEL; }

/* Set `*result` to whether bfloat16 holds each of these numbers exactly. */
EXPORTED void fits_bfloat16(long *result, const uint32_t *numbers, long count, long threads) {
    uint32_t bits = 0;
#pragma omp parallel for simd reduction(| : bits) num_threads(threads)
    for (long i = 0; i < count; i++) bits |= numbers[i];
    *result = !(bits & 0xFFFF);
}

/* Pack b [k, n]. With `narrow`, k is even and each pair of rows becomes one row of words. */
EXPORTED void pack_panels(float *panels, long k, long n, MATRIX(b), long narrow, long threads) {
#pragma omp parallel for schedule(dynamic, 4) num_threads(threads)
    for (long j = 0; j < n; j += PANEL) {
        Matrix columns = from((Matrix)OF(b), 0, j);
        if (!narrow) {
            pack(panels + j * k, k, columns, k, min(PANEL, n - j));
            continue;
        }
        for (long start = 0; start < k; start += 64) {
            float wide[64 * PANEL] = {};
            long depth = min(64, k - start);
            pack(wide, depth, from(columns, start, 0), depth, min(PANEL, n - j));
            for (long i = 0; i < depth; i += 2)
                for (long at = i * PANEL; at < (i + 1) * PANEL; at += LANES)
                    *(words *)(panels + (j * k + (start - i) * PANEL) / 2 + at) =
                        *(words *)(wide + at) >> 16 | *(words *)(wide + at + PANEL);
        }
    }
}

/* c [m, columns] = a [m, k] · one panel, or with `add`, +=. The panel after it is prefetched meanwhile. */
static void multiply_panel(long m, long columns, long k, const float *a, const float *panel, bool narrow, float *c,
                           long c_row, bool add) {
    long step = even_depth(k), bytes = ceil_div(PANEL * sizeof(float), ceil_div(m, TILE_ROWS));
    for (long start = 0; start < k; start += step) {
        long depth = min(step, k - start), lead = m > TILE_ROWS ? depth >> narrow : 32;
        const float *b = panel + (start >> narrow) * PANEL;
        Prefetch ahead = {(const char *)(b + lead * PANEL), bytes};
        Matrix left = {a + start, k, 1};
        (narrow ? multiply_narrow : multiply)(m, columns, depth, left, b, PANEL, c, c_row, add || start, ahead);
    }
}

/* c [m, n] = a [m, k] · weight + a · lora_a · lora_b. `low_rank` [m, rank] is scratch. */
EXPORTED void packed_linear(float *c, float *low_rank, long m, const float *a, const PackedLinear *layer, long threads) {
    long n = layer->outputs, k = layer->inputs, rank = layer->rank, panels = ceil_div(n, PANEL);
#pragma omp parallel num_threads(m * n * k < MIN_PARALLEL_WORK / 8 ? 1 : threads)
    {
#pragma omp for collapse(2) schedule(static) nowait
        for (long i = 0; i < m; i += TILE_ROWS)
            for (long j = 0; j < rank; j += PANEL)
                multiply_panel(min(TILE_ROWS, m - i), min(PANEL, rank - j), k, a + i * k, layer->lora_a + j * k, false,
                               low_rank + i * rank + j, rank, false);
        for (int is_lora = 0; is_lora <= (rank > 0); is_lora++) {
            if (is_lora) {
#pragma omp barrier
            }
            const float *left = is_lora ? low_rank : a, *right = is_lora ? layer->lora_b : layer->weight;
            long depth = is_lora ? rank : k, narrow = !is_lora && layer->is_narrow;
#pragma omp for collapse(2) schedule(static) nowait
            for (long panel = 0; panel < panels; panel++)
                for (long i = 0; i < m; i += ROW_CHUNK) {
                    long j = panel * PANEL;
                    multiply_panel(min(ROW_CHUNK, m - i), min(PANEL, n - j), depth, left + i * depth,
                                   right + (j * depth >> narrow), narrow, c + i * n + j, n, is_lora);
                }
        }
    }
}
