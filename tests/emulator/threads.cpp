// GPU threads as fibers. Blocks run one after another, and a thread runs until it waits at a barrier or a collective.
// A warp runs as far as it can before the next one starts, so that a missing barrier shows as a wrong result.
#include <sys/mman.h>

#include <cstdio>
#include <cstdlib>
#include <vector>

#include "cuda_runtime.h"
#include "tensor/drivers/cuda.h"

dim3 threadIdx, blockIdx, blockDim, gridDim;

// Saves the registers that a call preserves, and carries on from another stack (x86-64, System V).
extern "C" void emulator_switch_stack(void **save, void *load);
asm(".pushsection .text\n"
    "emulator_switch_stack:\n"
    "  push %rbp; push %rbx; push %r12; push %r13; push %r14; push %r15\n"
    "  mov %rsp, (%rdi); mov %rsi, %rsp\n"
    "  pop %r15; pop %r14; pop %r13; pop %r12; pop %rbx; pop %rbp\n"
    "  ret\n"
    ".popsection");

namespace emulator {
namespace {

constexpr size_t kStackBytes = 256 << 10;

struct Copy {
    void *shared;
    const void *global;
    int group;
};
struct Thread {
    void *stack_pointer;
    dim3 index;
    unsigned mask;  // of the collective that it waits at
    void (*combine)(void *const[32]);
    std::vector<Copy> copies;
    int groups;
    LaneValues received;  // from an exchange in part of a warp
};
struct Warp {
    unsigned lanes, runnable, at_collective, asleep;  // bit sets
    void *slots[32];
    LaneValues received;  // from an exchange in the whole warp
};

Thread threads[1024];
Warp warps[32];
int thread_count, current, exited, at_barrier, votes, barrier_result;
bool backwards;
void *host_stack_pointer;
char *shared_memory;
const std::function<void()> *body;

// A GPU promises no order, so blocks and threads run forwards or backwards, by a fixed pseudo-random sequence.
bool draw_direction() {
    static const bool always_forwards = getenv("SPOOL_EMULATOR_FORWARDS");
    static uint64_t state;
    state = state * 6364136223846793005u + 1442695040888963407u;
    return !always_forwards && state >> 63;
}

// Switches to a runnable thread, in the current warp if it has one, or back to the host when the block has ended.
void run_next(void **save) {
    int warp_count = (thread_count + 31) / 32, w = current / 32;
    for (int tried = 0; !warps[w].runnable; w = (w + (backwards ? warp_count - 1 : 1)) % warp_count) {
        if (++tried < warp_count) continue;
        if (exited == thread_count) return emulator_switch_stack(save, host_stack_pointer);
        fail(exited ? "a barrier or warp collective waits for threads that have exited"
                    : "deadlock: threads wait at different barriers or warp collectives");
    }
    current = 32 * w + (backwards ? 31 - __builtin_clz(warps[w].runnable) : __builtin_ctz(warps[w].runnable));
    threadIdx = threads[current].index;
    if (save != &threads[current].stack_pointer) emulator_switch_stack(save, threads[current].stack_pointer);
}

void suspend() {
    warps[current / 32].runnable &= ~(1u << lane());
    run_next(&threads[current].stack_pointer);
}

void thread_main() {
    (*body)();
    exited++;
    suspend();
}

void wake_all() {
    for (int w = 0; 32 * w < thread_count; w++) warps[w].runnable = warps[w].lanes;
}

void run_block() {
    static char *stacks = (char *)mmap(nullptr, 1024 * kStackBytes, PROT_READ | PROT_WRITE,
                                       MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0);
    for (int i = 0; i < thread_count; i++) {
        // Staggered, so that the stacks do not share cache sets. The frame is six registers and two return addresses.
        void **frame = (void **)(stacks + (i + 1) * kStackBytes - i % 64 * 192) - 8;
        frame[6] = (void *)thread_main;
        frame[7] = nullptr;
        threads[i].stack_pointer = frame;
        threads[i].copies.clear();
        threads[i].groups = 0;
    }
    wake_all();
    backwards = draw_direction();
    current = backwards ? thread_count - 1 : 0;
    exited = 0;
    run_next(&host_stack_pointer);
}

void share_values(void *const slots[32]) {
    Warp &warp = warps[current / 32];
    LaneValues &values = threads[current].received;
    values.mask = threads[current].mask;
    for (int i = 0; i < 32; i++) values.of[i] = slots[i] ? *static_cast<uint64_t *>(slots[i]) : ~uint64_t(0);
    if (values.mask == warp.lanes) return void(warp.received = values);
    for (int i = 0; i < 32; i++)
        if (slots[i]) threads[current / 32 * 32 + i].received = values;
}

}  // namespace

void fail(const char *what) {
    fprintf(stderr, "CUDA emulator: %s\n", what);
    if (body)
        fprintf(stderr, "  in block (%u, %u, %u), thread %d; gdb's backtrace names the kernel\n", blockIdx.x,
                blockIdx.y, blockIdx.z, current);
    abort();
}

void require_ampere(const char *what) {
    if (spi_cuda_gpu.capability < 80) fail(what);
}

void require_aligned(const void *pointer, size_t bytes, const char *what) {
    if ((uintptr_t)pointer % bytes) fail(what);
}

void run_grid(const cudaLaunchConfig_t &config, const std::function<void()> &thread_body) {
    static char *shared_end = map_guarded(kMaxSharedBytes, 16) + kMaxSharedBytes;
    shared_memory = shared_end - (config.dynamicSmemBytes + 15) / 16 * 16;
    gridDim = config.gridDim;
    blockDim = config.blockDim;
    body = &thread_body;
    thread_count = blockDim.x * blockDim.y * blockDim.z;
    for (int i = 0; i < thread_count; i++) {
        threads[i].index = dim3(i % blockDim.x, i / blockDim.x % blockDim.y, i / blockDim.x / blockDim.y);
        warps[i / 32].lanes = ~0u >> (31 - i % 32);
    }
    uint64_t blocks = uint64_t(gridDim.x) * gridDim.y * gridDim.z;
    bool last_first = draw_direction();
    for (uint64_t i = 0; i < blocks; i++) {
        uint64_t b = last_first ? blocks - 1 - i : i;
        blockIdx = dim3(b % gridDim.x, b / gridDim.x % gridDim.y, b / gridDim.x / gridDim.y);
        memset(shared_memory, 0xff, shared_end - shared_memory);
        run_block();
    }
    body = nullptr;
}

int lane() { return current % 32; }
void *dynamic_shared() { return shared_memory; }

int block_barrier(bool vote) {
    votes += vote;
    if (++at_barrier < thread_count) {
        suspend();
    } else {
        barrier_result = votes;
        at_barrier = votes = 0;
        wake_all();
    }
    return barrier_result;
}

void sleep_until_woken() {
    warps[current / 32].asleep |= 1u << lane();
    suspend();
}

void wake_sleepers() {
    for (int w = 0; 32 * w < thread_count; w++) {
        warps[w].runnable |= warps[w].asleep;
        warps[w].asleep = 0;
    }
}

void rendezvous(unsigned mask, void *slot, void (*combine)(void *const[32])) {
    Warp &warp = warps[current / 32];
    if (!(mask >> lane() & 1)) fail("a lane is missing from its own mask");
    mask &= warp.lanes;
    threads[current].mask = mask;
    threads[current].combine = combine;
    warp.slots[lane()] = slot;
    warp.at_collective |= 1u << lane();
    if ((warp.at_collective & mask) != mask) return suspend();
    void *slots[32] = {};
    for (int i = 0; i < 32; i++) {
        if (!(mask >> i & 1)) continue;
        const Thread &other = threads[current / 32 * 32 + i];
        if (other.mask != mask) return suspend();  // it has another collective to finish first
        if (other.combine != combine) fail("lanes meet at different warp collectives");
        slots[i] = warp.slots[i];
    }
    if (combine) combine(slots);
    warp.at_collective &= ~mask;
    warp.runnable |= mask;
}

const LaneValues &exchange(unsigned mask, uint64_t value) {
    rendezvous(mask, &value, share_values);
    const Warp &warp = warps[current / 32];
    return threads[current].mask == warp.lanes ? warp.received : threads[current].received;
}

// A real copy lands at any time before the wait, so until then its destination holds NaNs.
void start_copy(void *shared, const void *global) {
    memset(shared, 0xff, 16);
    threads[current].copies.push_back({shared, global, threads[current].groups});
}

void commit_copies() { threads[current].groups++; }

void finish_copies(int pending_groups) {
    Thread &thread = threads[current];
    auto copy = thread.copies.begin();
    for (; copy != thread.copies.end() && copy->group < thread.groups - pending_groups; ++copy)
        copy->global ? memcpy(copy->shared, copy->global, 16) : memset(copy->shared, 0, 16);
    thread.copies.erase(thread.copies.begin(), copy);
}

}  // namespace emulator
