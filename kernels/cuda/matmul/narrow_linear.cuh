// Narrow Linears in bf16, on Hopper. Their time goes to launches and to passes over the rows, so one kernel takes all
// the Linears that share an input, as if their outputs lay side by side.
#pragma once
#include "kernels/cuda/device/swizzled_tile.cuh"
#include "kernels/matmul.h"

// narrow_product.cu
bool joint_product(const spk_joint_product *product);
// narrow_gradients.cu
bool joins_linear_gradients(const spk_linear_gradients *gradients);
void joint_linear_gradients(const spk_linear_gradients *gradients);
