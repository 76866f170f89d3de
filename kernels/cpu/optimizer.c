#include "kernels/optimizer.h"

#include "kernels/cpu/maths.h"

static void adamw(const spk_parameter *parameter, const spk_update_rule *rule, double rate) {
    real *value = spi_address(parameter->value), *first = spi_address(parameter->first_moment),
         *second = spi_address(parameter->second_moment);
    const real *grad = spi_address(parameter->grad);
    double step = (double)*(const int64_t *)spi_address(parameter->step);
    real shrink = (real)(1 - rate * parameter->weight_decay), eps = (real)rule->eps;
    const real *direction = spi_address(parameter->direction);
    real step_size = direction ? (real)rate : (real)(rate / (1 - pow(rule->beta1, step)));
    real correction = (real)(1 / sqrt(1 - pow(rule->beta2, step)));
    real beta1 = (real)rule->beta1, beta2 = (real)rule->beta2;
    real first_share = (real)(1 - rule->beta1), second_share = (real)(1 - rule->beta2);
#pragma omp parallel for simd if (parallel : parameter->count >= PARALLEL_ELEMENTS)
    for (int64_t i = 0; i < parameter->count; i++) {
        // All loads come first: the arrays are aligned alike, and a load after a store would wait for a false match.
        const real g = grad[i], shrunk = value[i] * shrink, mean = beta1 * first[i] + first_share * g;
        const real square = beta2 * second[i] + second_share * g * g;  // g * g alone might overflow
        value[i] =
            shrunk - (direction ? step_size * direction[i] : step_size * mean / (spk_sqrt(square) * correction + eps));
        first[i] = mean, second[i] = square;
    }
}

static void sgd(const spk_parameter *parameter, const spk_update_rule *rule, double rate) {
    real *value = spi_address(parameter->value), *velocity = spi_address(parameter->first_moment);
    real decay = (real)parameter->weight_decay, momentum = (real)rule->beta1;
#pragma omp parallel for if (parameter->count >= PARALLEL_ELEMENTS)
    for (int64_t i = 0; i < parameter->count; i++) {
        real direction = ((const real *)spi_address(parameter->grad))[i] + decay * value[i];
        if (velocity) {
            velocity[i] = momentum * velocity[i] + direction;
            direction = rule->nesterov ? direction + momentum * velocity[i] : velocity[i];
        }
        value[i] -= (real)rate * direction;
    }
}

static void step(sp_dtype dtype, const spk_parameter *parameters, int count, const spk_update_rule *rule) {
    (void)dtype;
    if (((const spi_device_state *)spi_address(rule->state))->error) return;
    double rate = *(const double *)spi_address(rule->rate);
    for (int i = 0; i < count; i++) {
        ++*(int64_t *)spi_address(parameters[i].step);
        (rule->adamw ? adamw : sgd)(&parameters[i], rule, rate * parameters[i].rate_scale);
    }
}

// In a fixed number of parts: an OpenMP reduction would add the threads' sums in any order.
static double sum_of_squares(const real *x, int64_t count, double unit) {
    enum { PARTS = 64 };
    double sums[PARTS], total = 0;
    int64_t parts = count >= PARALLEL_ELEMENTS ? PARTS : 1;
#pragma omp parallel for if (parts > 1)
    for (int64_t part = 0; part < parts; part++) {
        double sum = 0;
#pragma omp simd reduction(+ : sum)
        for (int64_t i = count * part / parts; i < count * (part + 1) / parts; i++) {
            double scaled = sizeof(real) < sizeof(double) ? x[i] : x[i] * unit;
            sum += scaled * scaled;
        }
        sums[part] = sum;
    }
    for (int64_t part = 0; part < parts; part++) total += sums[part];
    return total;
}

static double norm_of(const spk_parameter *parameters, int count, double unit) {
    double squares = 0;
    for (int i = 0; i < count; i++)
        squares += sum_of_squares(spi_address(parameters[i].grad), parameters[i].count, unit);
    return sqrt(squares) / unit;
}

static void scale_gradients(const spk_parameter *parameters, int count, real factor) {
    for (int i = 0; i < count; i++) {
        real *grad = spi_address(parameters[i].grad);
#pragma omp parallel for if (parameters[i].count >= PARALLEL_ELEMENTS)
        for (int64_t at = 0; at < parameters[i].count; at++) grad[at] *= factor;
    }
}

static void clip(sp_dtype dtype, const spk_parameter *parameters, int count, double max_norm, spi_memory result) {
    double norm = norm_of(parameters, count, 1), unit = spk_unit_for_norm(norm);
    if (dtype == SP_F64 && unit != 1) norm = norm_of(parameters, count, unit);
    *(real *)spi_address(result) = (real)norm;
    double factor = max_norm / (norm + 1e-6);
    if (factor < REAL_MIN) {  // as one real it would lose its digits
        scale_gradients(parameters, count, REAL_MIN);
        factor = max_norm / REAL_MIN / (norm + 1e-6);
    }
    if (!((real)factor >= 1)) scale_gradients(parameters, count, (real)factor);
}

CPU_KERNELS(optimizer) = {.step = step, .clip = clip};
