// Linears of a single row, as in decoding. Their time goes to launches and to reading the weights once.
#pragma once
#include "kernels/matmul.h"

// As joint_product in spk_matmul_kernels.
bool vector_product(const spk_joint_product *product);
