#include "kernels/cuda/dense/group_parts.cuh"

namespace dense {
namespace {

constexpr int kThreads = 256, kVector = 4;

__global__ void sum_parts_kernel(Strided from, Strided to, int parts, int64_t heads, int64_t keys, int width,
                                 int64_t vectors) {
    for (int64_t i = grid_thread(); i < vectors; i += grid_threads()) {
        int64_t row = i * kVector / width, column = i * kVector - row * width;
        int64_t key = row % keys, head = row / keys % heads, batch = row / keys / heads;
        float sums[kVector] = {};
#pragma unroll 4
        for (int part = 0; part < parts; part++) {
            float terms[kVector];
            load_vector(terms, from.at<bf16>(batch, head * parts + part, key, column));
#pragma unroll
            for (int e = 0; e < kVector; e++) sums[e] += terms[e];
        }
        store_vector(to.at<bf16>(batch, head, key, column), sums);
    }
}

}  // namespace

int group_parts_for(const Problem &p, int64_t key_tiles) {
    // In a long job over more heads, blocks drift apart, and no longer find each other's queries in the L2 cache.
    constexpr int kMostHeads = 4, kLongQueries = 8192, kLeastQueries = 256;
    if (p.queries < kLeastQueries) return 1;
    int parts = 1;
    auto is_enough = [&] {
        return p.group % parts == 0 && p.batches * p.kv_heads * parts * key_tiles > sm_count() &&
               (p.group <= kMostHeads * parts || p.queries < kLongQueries);
    };
    while (parts < p.group && !is_enough()) parts++;
    return parts;
}

bool split_groups(Problem &p, int parts) {
    if (parts == 1) return true;
    p.kv_heads *= parts, p.group /= parts;
    auto in_scratch = [&](int64_t width) {
        int64_t of_head = p.keys * width, of_batch = p.kv_heads * of_head;
        return Strided{scratch<bf16>(p.batches * of_batch), of_batch, of_head, width, 1};
    };
    p.dk = in_scratch(p.key_width), p.dv = in_scratch(p.value_width);
    return p.dk.data && p.dv.data;
}

bool sum_group_parts(const Problem &split, const Problem &whole) {
    int parts = int(split.kv_heads / whole.kv_heads);
    auto sum = [&](Strided from, Strided to, int width) {
        int64_t vectors = whole.batches * whole.kv_heads * whole.keys * width / kVector;
        return launch(sum_parts_kernel, grid_for(vectors, kThreads), kThreads, 0, from, to, parts, whole.kv_heads,
                      whole.keys, width, vectors);
    };
    return parts == 1 || (sum(split.dk, whole.dk, whole.key_width) && sum(split.dv, whole.dv, whole.value_width));
}

}  // namespace dense
