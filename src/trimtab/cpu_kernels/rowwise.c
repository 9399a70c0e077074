/* What is done to each row on its own, in one pass where torch makes several. */

#include "kernels.h"

#define ROWS(rows, width) _Pragma("omp parallel for num_threads(rows * width < 16384 ? 1 : threads)") for (long i = 0; i < rows; i++)
#define ALONG(width) for (long j = 0, left = width; left > 0; j += LANES, left -= LANES)

INLINE float inverse_root_mean_square(const float *x, long width, float epsilon) {
    vec squares = {};
    ALONG(width) squares += load(x + j, left, 0) * load(x + j, left, 0);
    return 1 / sqrtf(sum_of(squares) / width + epsilon);
}

/* y = x / rms(x) · (offset + weight) */
EXPORTED void normalize(float *y, const float *x, const float *weight, long rows, long width, double offset,
                        double epsilon, long threads) {
    ROWS(rows, width) {
        long at = i * width;
        float inverse = inverse_root_mean_square(x + at, width, epsilon);
        ALONG(width) store(y + at + j, left, load(x + at + j, left, 0) * inverse * (load(weight + j, left, 0) + (float)offset));
    }
}

EXPORTED void normalize_backward(float *to_x, const float *upstream, const float *x, const float *weight, long rows,
                                 long width, double offset, double epsilon, long threads) {
    ROWS(rows, width) {
        long at = i * width;
        float inverse = inverse_root_mean_square(x + at, width, epsilon);
        vec along = {};
        ALONG(width) {
            vec weighted = load(upstream + at + j, left, 0) * (load(weight + j, left, 0) + (float)offset);
            along += weighted * load(x + at + j, left, 0);
            store(to_x + at + j, left, weighted);
        }
        float share = sum_of(along) * inverse * inverse / width;
        ALONG(width) store(to_x + at + j, left, (load(to_x + at + j, left, 0) - load(x + at + j, left, 0) * share) * inverse);
    }
}

INLINE vec sigmoid(vec x) { return 1 / (1 + exponential(-x)); }

/* y = silu(gate) · up, which is SwiGLU (Shazeer, 2020). */
EXPORTED void gate(float *y, const float *gates, long gate_row, const float *ups, long up_row, long rows, long width,
                   long threads) {
    ROWS(rows, width) ALONG(width) {
        vec x = load(gates + i * gate_row + j, left, 0);
        store(y + i * width + j, left, x * sigmoid(x) * load(ups + i * up_row + j, left, 0));
    }
}

EXPORTED void gate_backward(float *to_gates, float *to_ups, const float *upstream, const float *gates, long gate_row,
                            const float *ups, long up_row, long rows, long width, long threads) {
    ROWS(rows, width) ALONG(width) {
        vec x = load(gates + i * gate_row + j, left, 0), open = sigmoid(x);
        vec passed = load(upstream + i * width + j, left, 0) * open;
        store(to_ups + i * width + j, left, passed * x);
        store(to_gates + i * width + j, left, passed * load(ups + i * up_row + j, left, 0) * (1 + x * (1 - open)));
    }
}

/* drawn [rows, 3]: token, log-probability and entropy. */
EXPORTED void draw(double *drawn, const float *logits, const double *uniforms, long rows, long width, double temperature,
                   long threads) {
    enum { RUN = 8 * LANES };
    ROWS(rows, width) {
        const float *x = logits + i * width;
        vec highest = spread(-INFINITY);
        ALONG(width) highest = larger(highest, load(x + j, left, -INFINITY));
        float peak = largest_of(highest), cooling = 1 / temperature;
        /* Short runs are added in float32, and their totals in float64, which keeps a draw's rounding near 1e-7. */
        double total = 0, moment = 0, totals[parts_of(width, RUN)];
        for (long start = 0; start < width; start += RUN) {
            vec weights = {}, moments = {};
            ALONG(least(RUN, width - start)) {
                vec score = (load(x + start + j, left, -INFINITY) - peak) * cooling, weight = exponential(score);
                weights += weight, moments += choose(weight > 0, weight * score, (vec){});
            }
            totals[start / RUN] = total += sum_of(weights), moment += sum_of(moments);
        }
        long run = 0, token = 0;
        double threshold = uniforms[i] * total;
        while (totals[run] <= threshold && run + 1 < parts_of(width, RUN)) run++;
        double running = run ? totals[run - 1] : 0;
        for (long j = run * RUN; j < least(width, (run + 1) * RUN) && running <= threshold; j++) {
            float weight = exponential(spread((x[j] - peak) * cooling))[0];
            running += weight, token = weight > 0 ? j : token;
        }
        drawn[3 * i] = token;
        drawn[3 * i + 1] = (x[token] - peak) * cooling - log(total);
        drawn[3 * i + 2] = log(total) - moment / total;
    }
}
