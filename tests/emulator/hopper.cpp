// Hopper's barriers, TMA and wgmma. Loads land as early as they can, and products and additions happen as late
// as they can, so that a buffer which is reused too soon shows as a wrong result.
#include "kernels/cuda/device/hopper.cuh"

#include <deque>
#include <vector>

using namespace emulator;

namespace {

struct __attribute__((packed, may_alias)) Mbarrier {
    uint16_t arrivals, missing : 15, parity : 1;
    int32_t bytes;
};

void update(uint64_t &word, int arrived, int bytes) {
    auto &barrier = reinterpret_cast<Mbarrier &>(word);
    if (arrived > barrier.missing) fail("too many arrivals at an mbarrier");
    barrier.missing -= arrived;
    barrier.bytes += bytes;
    if (barrier.missing || barrier.bytes) return;
    barrier.missing = barrier.arrivals;
    barrier.parity ^= 1;
    wake_sleepers();
}

struct {
    int arrived;
    unsigned phase;
} named_barriers[16];

uint32_t swizzled(uint32_t address) { return address ^ (address >> 7 & 7) << 4; }

// Element k of row or column `index` of an operand in shared memory.
float operand_element(uint32_t descriptor, bool transposed, int index, int k) {
    uint32_t start = (descriptor & 0x3fff) * 16, next_columns = (descriptor >> 16 & 0x3fff) * 16;
    uint32_t offset = transposed ? index / 64 * next_columns + k * 128 + index % 64 * 2 : index * 128 + k * 2;
    return __uint_as_float(uint32_t(dynamic_shared<uint16_t>()[swizzled(start + offset) / 2]) << 16);
}

using Batch = std::vector<Product>;
struct Addition {
    float *to;
    const float *from;
    int count;
};
struct Background {
    Batch open;
    std::deque<Batch> committed;
    std::deque<Addition> additions;
} background[1024];

// One warp's 16 rows of the lanes' oldest batch.
void multiply_batch(void *const slots[32]) {
    auto of_lane = [&](int lane) -> const Batch & { return *static_cast<Batch *>(slots[lane]); };
    for (size_t i = 0; i < of_lane(0).size(); i++) {
        const Product &product = of_lane(0)[i];
        float a[16][16], b[16][192], d[16][192] = {};
        for (int k = 0; k < 16; k++) {
            for (int m = 0; m < 16; m++) {
                const uint32_t *registers = of_lane(m % 8 * 4 + k % 8 / 2)[i].a_registers;
                a[m][k] = registers
                              ? __uint_as_float(registers[m / 8 + k / 8 * 2] >> k % 2 * 16 << 16)
                              : operand_element(product.a, product.transposed_a, threadIdx.x / 32 % 4 * 16 + m, k);
            }
            for (int n = 0; n < product.columns; n++) b[k][n] = operand_element(product.b, product.transposed_b, n, k);
        }
        for (int m = 0; m < 16; m++)
            for (int k = 0; k < 16; k++)
                for (int n = 0; n < product.columns / 64 * 64; n++) d[m][n] += a[m][k] * b[k][n];
        for (int lane = 0; lane < 32; lane++) {
            float *sums = of_lane(lane)[i].d;
            for (int e = 0; e < product.columns / 2; e++)
                sums[e] = (product.add ? sums[e] : 0) + d[lane / 4 + e / 2 % 2 * 8][e / 4 * 8 + lane % 4 * 2 + e % 2];
        }
    }
}

struct StoreLane {
    void *row;
    const uint32_t *tiles;
};

void store_tiles(void *const slots[32]) {
    auto of_lane = [&](int lane) { return static_cast<StoreLane *>(slots[lane]); };
    for (int i = 0; i < 4; i++)
        for (int lane = 0; lane < 32; lane++)
            static_cast<uint32_t *>(of_lane(8 * i + lane / 4)->row)[lane % 4] = of_lane(lane)->tiles[i];
}

void require_bulk_alignment(const void *shared, const void *global, int bytes) {
    if (((uintptr_t)shared | (uintptr_t)global | bytes) % 16) fail("a bulk copy that is not in units of 16 bytes");
}

}  // namespace

void mbarrier_init(uint64_t &barrier, int arrivals) {
    reinterpret_cast<Mbarrier &>(barrier) = {uint16_t(arrivals), uint16_t(arrivals), 0, 0};
}
void mbarrier_arrive_expecting(uint64_t &barrier, int bytes) { update(barrier, 1, bytes); }
void mbarrier_wait(uint64_t &barrier, unsigned parity) {
    while (reinterpret_cast<Mbarrier &>(barrier).parity == parity) sleep_until_woken();
}

void named_barrier_arrive(int id, int threads) {
    if (++named_barriers[id].arrived < threads) return;
    named_barriers[id] = {0, named_barriers[id].phase + 1};
    wake_sleepers();
}
void named_barrier_sync(int id, int threads) {
    unsigned phase = named_barriers[id].phase;
    named_barrier_arrive(id, threads);
    while (named_barriers[id].phase == phase) sleep_until_woken();
}

bool make_tensor_map(TensorMap *map, void *data, const uint64_t (&sizes)[4], const uint64_t (&strides)[3],
                     unsigned rows) {
    *map = {(char *)data, {sizes[0], sizes[1], sizes[2], sizes[3]}, {strides[0], strides[1], strides[2]}, rows};
    return ((uintptr_t)data | strides[0] | strides[1] | strides[2]) % 16 == 0 &&
           (strides[0] | strides[1] | strides[2]) >> 40 == 0 && rows <= 256;
}

void tensor_load(void *shared, const TensorMap &map, uint64_t &barrier, int column, int row, int head, int batch) {
    require_aligned(shared, 1024, "a swizzled tile at a misaligned address");
    const char *matrix = map.data + head * map.strides[1] + batch * map.strides[2];
    for (uint64_t r = 0; r < map.rows; r++) {
        for (uint64_t c = 0; c < 64; c++) {
            bool inside = column + c < map.sizes[0] && row + r < map.sizes[1] && uint64_t(head) < map.sizes[2] &&
                          uint64_t(batch) < map.sizes[3];
            static_cast<uint16_t *>(shared)[swizzled(r * 128 + c * 2) / 2] =
                inside ? reinterpret_cast<const uint16_t *>(matrix + (row + r) * map.strides[0])[column + c] : 0;
        }
    }
    update(barrier, 0, -int(map.rows * 128));
}

void bulk_load(void *shared, const void *global, int bytes, uint64_t &barrier) {
    require_bulk_alignment(shared, global, bytes);
    memcpy(shared, global, bytes);
    update(barrier, 0, -bytes);
}

void bulk_add_f32(void *global, const void *shared, int bytes) {
    require_bulk_alignment(shared, global, bytes);
    background[threadIdx.x].additions.push_back({(float *)global, (const float *)shared, bytes / 4});
}

void emulator::finish_additions(int pending) {
    for (auto &additions = background[threadIdx.x].additions; int(additions.size()) > pending; additions.pop_front())
        for (int i = 0; i < additions.front().count; i++) additions.front().to[i] += additions.front().from[i];
}

void stmatrix_x4(void *row, const uint32_t (&tiles)[4]) {
    require_aligned(row, 16, "stmatrix to a misaligned row");
    StoreLane own = {row, tiles};
    rendezvous(~0u, &own, store_tiles);
}

void emulator::start_product(const Product &product) { background[threadIdx.x].open.push_back(product); }

void wgmma_commit() {
    Background &own = background[threadIdx.x];
    own.committed.emplace_back().swap(own.open);
}

void emulator::finish_products(int pending_batches) {
    for (auto &batches = background[threadIdx.x].committed; int(batches.size()) > pending_batches; batches.pop_front())
        rendezvous(~0u, &batches.front(), multiply_batch);
}
