// The core of the CUDA emulator, which runs the project's .cu files on the CPU. See docs/internals/testing.md.
#pragma once
#include <cstddef>
#include <cstdint>
#include <functional>

#include "cuda_runtime_api.h"

namespace emulator {

constexpr size_t kMaxSharedBytes = 227 << 10;

// Reports what would be a crash, a hang or undefined behaviour on a GPU, and aborts.
[[noreturn]] void fail(const char *what);
void require_ampere(const char *what);  // under SPOOL_CUDA_LIMITS, the GPU may be older
void require_aligned(const void *pointer, size_t bytes, const char *what);

// Does a piece of stream work at once, with device memory unlocked, or records it while a graph is being captured.
void enqueue(std::function<void()> work);
cudaError_t launch(const cudaLaunchConfig_t &config, const void *kernel, const std::function<void()> &thread_body);
void run_grid(const cudaLaunchConfig_t &config, const std::function<void()> &thread_body);
// `bytes` of 0xff (NaN in every float type, -1 in every integer type) that end at a page which cannot be touched.
char *map_guarded(size_t bytes, size_t alignment);
void require_device_memory(const void *pointer, size_t bytes, const char *what);

// For the running GPU thread:
int lane();
void *dynamic_shared();
int block_barrier(bool vote);                       // the number of threads that voted true
void start_copy(void *shared, const void *global);  // a null source writes zeros
void commit_copies();
void finish_copies(int pending_groups);
// For waiting on a condition in a loop. Whoever changes it wakes all threads that sleep.
void sleep_until_woken();
void wake_sleepers();

// Waits for the lanes in `mask`. The last to arrive calls `combine` on all their `slot`s (null outside the mask).
void rendezvous(unsigned mask, void *slot, void (*combine)(void *const slots[32]));

// Hands every lane in `mask` the values of them all. Other lanes' entries are all ones.
struct LaneValues {
    uint64_t of[32];
    unsigned mask;
};
const LaneValues &exchange(unsigned mask, uint64_t value);

}  // namespace emulator
