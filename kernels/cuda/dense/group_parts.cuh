// A backward job takes a tile of keys, and all the heads that share it. Where that makes few and long jobs, each group
// of heads is cut into parts. Those get key gradients of their own, which are summed afterwards.
#pragma once
#include "kernels/cuda/dense/dense.cuh"

namespace dense {

int group_parts_for(const Problem &p, int64_t key_tiles);
// Makes each part a key/value head, with `dk` and `dv` in scratch memory. `k` and `v` keep their heads.
bool split_groups(Problem &p, int parts);
bool sum_group_parts(const Problem &split, const Problem &whole);

}  // namespace dense
