// Optimiser steps and clipping. One launch covers up to 256 parameters, whose table travels as a kernel argument: there
// is no upload, and a captured graph keeps its own copy.
#include <float.h>

#include "kernels/cuda/muon.cuh"
#include "kernels/cuda/reduce.cuh"
#include "kernels/optimizer.h"

namespace {

constexpr int kThreads = 256, kBatch = 4, kBlockElements = 4096;
constexpr int kCapacity = CUDART_VERSION >= 12010 ? 256 : 32;  // before CUDA 12.1, arguments end at 4 KB

// spk_parameter, with addresses.
struct Parameter {
    void *value, *grad, *first_moment, *second_moment, *direction, *rounded, *step;
    int64_t count;
    double rate_scale, weight_decay;
};

Parameter with_addresses(const spk_parameter &p) {
    return {spi_address(p.value),
            spi_address(p.grad),
            spi_address(p.first_moment),
            spi_address(p.second_moment),
            spi_address(p.direction),
            spi_address(p.rounded),
            spi_address(p.step),
            p.count,
            p.rate_scale,
            p.weight_decay};
}

__device__ bool has_error(const spk_update_rule &rule) {
    return static_cast<const spi_device_state *>(spi_address(rule.state))->error;
}

struct Table {
    int count;
    unsigned first_block[kCapacity + 1];
    Parameter parameters[kCapacity];

    // The parameter that this block has a piece of.
    __device__ int find() const {
        int found = 0;
        for (int step = kCapacity / 2; step > 0; step /= 2)
            if (found + step < count && first_block[found + step] <= blockIdx.x) found += step;
        return found;
    }

    // Calls use(i, load(i)) for the thread's share of that piece, with several loads in flight.
    template <typename Load, typename Use>
    __device__ __forceinline__ void for_each_element(int parameter, Load load, Use use) const {
        int64_t start = int64_t(blockIdx.x - first_block[parameter]) * kBlockElements;
        int64_t end = min(parameters[parameter].count, start + kBlockElements);
        for (int64_t first = start + threadIdx.x; first < end; first += kBatch * kThreads) {
            decltype(load(first)) loaded[kBatch];
#pragma unroll
            for (int j = 0; j < kBatch; j++) loaded[j] = load(min(first + j * kThreads, end - 1));
#pragma unroll
            for (int j = 0; j < kBatch; j++)
                if (first + j * kThreads < end) use(first + j * kThreads, loaded[j]);
        }
    }
};

// Calls body(table, blocks) until the parameters are used up.
template <typename Body>
void for_each_table(const spk_parameter *parameters, int count, Body body) {
    Table table = {};
    for (int i = 0; i < count; i++) {
        table.parameters[table.count] = with_addresses(parameters[i]);
        table.first_block[table.count + 1] =
            table.first_block[table.count] + ceil_div(parameters[i].count, kBlockElements);
        if (++table.count < kCapacity && i + 1 < count) continue;
        body(table, table.first_block[table.count]);
        table.count = 0;
    }
}

// What a step needs of a parameter's rate and step count, which is worked out once and in f64.
template <typename T>
struct Factors {
    T rate;         // AdamW: over 1 - beta1^step, unless a direction is given
    T decay;        // AdamW: 1 - rate * weight_decay.  SGD: weight_decay
    T root_factor;  // AdamW: 1 / sqrt(1 - beta2^step)
};

template <typename T>
__global__ void count_step(const __grid_constant__ Table table, spk_update_rule rule, Factors<T> *factors) {
    if (has_error(rule)) return;
    const Parameter &parameter = table.parameters[threadIdx.x];
    double step = double(++*static_cast<int64_t *>(parameter.step)),
           rate = *static_cast<const double *>(spi_address(rule.rate)) * parameter.rate_scale;
    if (rule.adamw) {
        factors[threadIdx.x] = {T(parameter.direction ? rate : rate / (1 - pow(rule.beta1, step))),
                                T(1 - rate * parameter.weight_decay), T(1 / sqrt(1 - pow(rule.beta2, step)))};
    } else {
        factors[threadIdx.x] = {T(rate), T(parameter.weight_decay), 0};
    }
}

template <typename T>
__global__ void __launch_bounds__(kThreads)
    update(const __grid_constant__ Table table, spk_update_rule rule, const Factors<T> *all_factors) {
    if (has_error(rule)) return;
    int found = table.find();
    const Parameter &parameter = table.parameters[found];
    Factors<T> factors = all_factors[found];
    T *value = static_cast<T *>(parameter.value), *grad = static_cast<T *>(parameter.grad);
    T *first = static_cast<T *>(parameter.first_moment), *second = static_cast<T *>(parameter.second_moment);
    const T *given = static_cast<const T *>(parameter.direction);
    T beta1 = T(rule.beta1), beta2 = T(rule.beta2), rest1 = T(1 - rule.beta1), rest2 = T(1 - rule.beta2),
      eps = T(rule.eps);
    auto set_value = [&, rounded = static_cast<bf16 *>(parameter.rounded)](int64_t i, T next) {
        value[i] = next;
        if (rounded) rounded[i] = bf16(float(next));
    };
    struct Element {
        T value, grad, first, second;
    };
    table.for_each_element(
        found,
        [&](int64_t i) {
            return Element{value[i], grad[i], first ? first[i] : 0, rule.adamw ? second[i] : 0};
        },
        [&](int64_t i, Element old) {
            if (rule.adamw) {
                T mean = beta1 * old.first + rest1 * old.grad,
                  square = beta2 * old.second + rest2 * old.grad * old.grad;
                first[i] = mean;
                second[i] = square;
                T direction = given ? given[i] : mean / (sqrt(square) * factors.root_factor + eps);
                set_value(i, old.value * factors.decay - factors.rate * direction);
                return;
            }
            T direction = old.grad + factors.decay * old.value;
            if (first) {
                T velocity = beta1 * old.first + direction;
                first[i] = velocity;
                direction = rule.nesterov ? direction + beta1 * velocity : velocity;
            }
            set_value(i, old.value - factors.rate * direction);
        });
}

template <typename T>
void step_as(const spk_parameter *parameters, int count, const spk_update_rule &rule) {
    Factors<T> *factors = scratch<Factors<T>>(kCapacity);
    if (!factors) return;
    for_each_table(parameters, count, [&](const Table &table, unsigned blocks) {
        if (launch(count_step<T>, 1, table.count, 0, table, rule, factors))
            launch(update<T>, blocks, kThreads, 0, table, rule, factors);
    });
}

void step(sp_dtype dtype, const spk_parameter *parameters, int count, const spk_update_rule *rule) {
    (dtype == SP_F64 ? step_as<double> : step_as<float>)(parameters, count, *rule);
}

// A block's part of the norm, in f64: for f32 its sum of squares, and for f64, where that might not fit, the root.
template <typename T>
__global__ void __launch_bounds__(kThreads) sum_squares(const __grid_constant__ Table table, double *parts) {
    int found = table.find();
    const T *grad = static_cast<const T *>(table.parameters[found].grad);
    auto squares_in = [&](double unit) {
        double sum = 0;
        table.for_each_element(
            found, [&](int64_t i) { return grad[i]; }, [&](int64_t, double x) { sum += (x * unit) * (x * unit); });
        return block_sum(sum);
    };
    double part = squares_in(1);
    if constexpr (sizeof(T) == 8) {
        double unit = spk_unit_for_norm(sqrt(part));
        part = sqrt(unit == 1 ? part : squares_in(unit)) / unit;
    }
    if (threadIdx.x == 0) parts[blockIdx.x] = part;
}

// Joins the parts. The gradients' factor is left as a product of two, since as one T it might lose its digits.
template <typename T>
struct NormOfParts : Summing<double> {
    T *norm, *factors;
    double max_norm;

    __device__ double combine(double a, double b) const {
        return sizeof(T) == 8 && a == a && b == b ? hypot(a, b) : a + b;
    }
    __device__ void store(double joined, int64_t, int64_t) const {
        constexpr double kSmallest = sizeof(T) == 8 ? DBL_MIN : FLT_MIN;
        double root = sizeof(T) == 8 ? joined : sqrt(joined), factor = max_norm / (root + 1e-6);
        *norm = T(root);
        factors[0] = T(factor < kSmallest ? kSmallest : factor);
        factors[1] = T(factor < kSmallest ? max_norm / kSmallest / (root + 1e-6) : 1);
    }
};

template <typename T>
__global__ void __launch_bounds__(kThreads) scale_down(const __grid_constant__ Table table, const T *factors) {
    T first = factors[0], second = factors[1];
    if (first >= 1) return;
    int found = table.find();
    T *grad = static_cast<T *>(table.parameters[found].grad);
    table.for_each_element(
        found, [&](int64_t i) { return grad[i]; }, [&](int64_t i, T x) { grad[i] = x * first * second; });
}

template <typename T>
void clip_as(const spk_parameter *parameters, int count, double max_norm, void *norm) {
    int64_t total_blocks = 0;
    for (int i = 0; i < count; i++) total_blocks += ceil_div(parameters[i].count, kBlockElements);
    double *parts = scratch<double>(total_blocks), *next = parts;
    T *factors = scratch<T>(2);
    if (!parts || !factors) return;
    for_each_table(parameters, count, [&](const Table &table, unsigned blocks) {
        launch(sum_squares<T>, blocks, kThreads, 0, table, next);
        next += blocks;
    });
    reduce(NormOfParts<T>{{}, static_cast<T *>(norm), factors, max_norm}, parts, 1, total_blocks, 1);
    if (sp_error()) return;
    for_each_table(parameters, count, [&](const Table &table, unsigned blocks) {
        launch(scale_down<T>, blocks, kThreads, 0, table, static_cast<const T *>(factors));
    });
}

void clip(sp_dtype dtype, const spk_parameter *parameters, int count, double max_norm, spi_memory norm) {
    (dtype == SP_F64 ? clip_as<double> : clip_as<float>)(parameters, count, max_norm, spi_address(norm));
}

}  // namespace

const spk_optimizer_kernels spk_optimizer_cuda = {step, clip, pack_for_muon, unpack_from_muon};
