// Blocks and the log-sum-exp, around passes that know only lists of keys.
#pragma once
#include "kernels/sparse.h"

using Forward = void(const spk_sparse_problem *problem, spi_memory mean_weights);
using Backward = void(const spk_sparse_problem *problem, const spk_heads *gradients);

void forward_with_options(Forward *forward, const spk_sparse_problem *problem, spi_memory mean_weights);
void backward_with_options(Backward *backward, const spk_sparse_problem *problem, const spk_heads *gradients);
