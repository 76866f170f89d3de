// A producer-consumer pipeline on Hopper: a ring of buffers in shared memory, through which TMA and warps pass tiles.
#pragma once
#include "kernels/cuda/device/swizzled_tile.cuh"

// Its barriers, often called full and empty. Writers and readers each count the tiles that have passed: that count is
// the `turn`, whose buffer is turn % Size, and whose phase is turn / Size.
template <int Size>
struct Ring {
    uint64_t written[Size], read[Size];

    __device__ void init(int writers, int reading_warps) {
        for (int i = 0; i < Size; i++) {
            mbarrier_init(written[i], writers);
            mbarrier_init(read[i], 32 * reading_warps);
        }
    }
    __device__ void await_room(unsigned turn) { mbarrier_wait(read[turn % Size], (turn / Size & 1) ^ 1); }
    __device__ void await_data(unsigned turn) { mbarrier_wait(written[turn % Size], turn / Size & 1); }
    // For the thread that drives TMA: waits for room, and returns the barrier for its loads.
    __device__ uint64_t &begin_load(unsigned turn, int bytes) {
        await_room(turn);
        mbarrier_arrive_expecting(written[turn % Size], bytes);
        return written[turn % Size];
    }
    // For whole warps.
    __device__ void publish(unsigned turn) {
        fence_async_readers();
        __syncwarp();
        if (threadIdx.x % 32 == 0) mbarrier_arrive(written[turn % Size]);
    }
    // Every lane arrives. It costs no more than one would, and compute-sanitizer can follow it.
    __device__ void release(unsigned turn) { mbarrier_arrive(read[turn % Size]); }
};
