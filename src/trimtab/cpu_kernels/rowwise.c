/* RMSNorm, RoPE, SwiGLU and sampling. Each handles a row of a matrix in one pass, where torch makes several. */

#include "kernels.h"

#define ROWS(rows, width) _Pragma("omp parallel for num_threads(rows * width < 16384 ? 1 : threads)") for (long i = 0; i < rows; i++)
#define ALONG(width) for (long j = 0, left = width; left > 0; j += LANES, left -= LANES)

INLINE float inverse_rms(const float *x, long width, float epsilon) {
    vec squares = {};
    ALONG(width) squares += load(x + j, left, 0) * load(x + j, left, 0);
    return 1 / sqrtf(reduce_sum(squares) / width + epsilon);
}

/* y = x / rms(x) · (offset + weight) */
EXPORTED void rms_norm(float *y, const float *x, const float *weight, long rows, long width, double offset,
                        double epsilon, long threads) {
    ROWS(rows, width) {
        long at = i * width;
        float inverse = inverse_rms(x + at, width, epsilon);
        ALONG(width) store(y + at + j, left, load(x + at + j, left, 0) * inverse * (load(weight + j, left, 0) + (float)offset));
    }
}

EXPORTED void rms_norm_backward(float *grad_x, const float *grad_out, const float *x, const float *weight, long rows,
                                 long width, double offset, double epsilon, long threads) {
    ROWS(rows, width) {
        long at = i * width;
        float inverse = inverse_rms(x + at, width, epsilon);
        vec dot = {};
        ALONG(width) {
            vec weighted = load(grad_out + at + j, left, 0) * (load(weight + j, left, 0) + (float)offset);
            dot += weighted * load(x + at + j, left, 0);
            store(grad_x + at + j, left, weighted);
        }
        float share = reduce_sum(dot) * inverse * inverse / width;
        ALONG(width) store(grad_x + at + j, left, (load(grad_x + at + j, left, 0) - load(x + at + j, left, 0) * share) * inverse);
    }
}

/* Apply RoPE (Su et al., 2021) to the first 2 · half features, or with a `direction` of -1 its transpose. y may be x. */
EXPORTED void rope(float *y, HEADS(x), const float *cosines, const float *sines, long table_row, long tokens, long heads,
                   long width, long half, double direction, long threads) {
#pragma omp parallel for num_threads(tokens * heads * width < 16384 ? 1 : threads)
    for (long token = 0; token < tokens; token++)
        for (long head = 0; head < heads; head++) {
            const float *source = x + token * x_token + head * x_head;
            float *to = y + (token * heads + head) * width;
            ALONG(half) {
                vec cos = load(cosines + token * table_row + j, left, 0), first = load(source + j, left, 0);
                vec sin = load(sines + token * table_row + j, left, 0) * (float)direction;
                vec second = load(source + half + j, left, 0);
                store(to + j, left, first * cos - second * sin);
                store(to + half + j, left, second * cos + first * sin);
            }
            for (long j = 2 * half; j < width; j++) to[j] = source[j];
        }
}

INLINE vec sigmoid(vec x) { return 1 / (1 + vec_exp(-x)); }

/* y = silu(gate) · up, which is SwiGLU (Shazeer, 2020). */
EXPORTED void swiglu(float *y, const float *gates, long gate_row, const float *ups, long up_row, long rows, long width,
                   long threads) {
    ROWS(rows, width) ALONG(width) {
        vec x = load(gates + i * gate_row + j, left, 0);
        store(y + i * width + j, left, x * sigmoid(x) * load(ups + i * up_row + j, left, 0));
    }
}

EXPORTED void swiglu_backward(float *grad_gates, float *grad_ups, const float *grad_out, const float *gates, long gate_row,
                            const float *ups, long up_row, long rows, long width, long threads) {
    ROWS(rows, width) ALONG(width) {
        vec x = load(gates + i * gate_row + j, left, 0), sig = sigmoid(x);
        vec passed = load(grad_out + i * width + j, left, 0) * sig;
        store(grad_ups + i * width + j, left, passed * x);
        store(grad_gates + i * width + j, left, passed * load(ups + i * up_row + j, left, 0) * (1 + x * (1 - sig)));
    }
}

/* Sample by inverse CDF. `samples` [rows, 3] gets the token, its log-probability and the entropy. */
EXPORTED void sample(double *samples, const float *logits, const double *uniforms, long rows, long width, double temperature,
                   long threads) {
    enum { RUN = 8 * LANES };
    ROWS(rows, width) {
        const float *x = logits + i * width;
        vec highest = splat(-INFINITY);
        ALONG(width) highest = vec_max(highest, load(x + j, left, -INFINITY));
        float peak = reduce_max(highest), inverse_temperature = 1 / temperature;
        /* Short runs are added in float32, and their totals in float64, which keeps the CDF's rounding near 1e-7. */
        double total = 0, moment = 0, totals[ceil_div(width, RUN)];
        for (long start = 0; start < width; start += RUN) {
            vec weights = {}, moments = {};
            ALONG(min(RUN, width - start)) {
                vec score = (load(x + start + j, left, -INFINITY) - peak) * inverse_temperature, weight = vec_exp(score);
                weights += weight, moments += blend(weight > 0, weight * score, (vec){});
            }
            totals[start / RUN] = total += reduce_sum(weights), moment += reduce_sum(moments);
        }
        long run = 0, token = 0;
        double threshold = uniforms[i] * total;
        while (totals[run] <= threshold && run + 1 < ceil_div(width, RUN)) run++;
        double running = run ? totals[run - 1] : 0;
        for (long j = run * RUN; j < min(width, (run + 1) * RUN) && running <= threshold; j++) {
            float weight = vec_exp(splat((x[j] - peak) * inverse_temperature))[0];
            running += weight, token = weight > 0 ? j : token;
        }
        samples[3 * i] = token;
        samples[3 * i + 1] = (x[token] - peak) * inverse_temperature - log(total);
        samples[3 * i + 2] = log(total) - moment / total;
    }
}
