// mma, ldmatrix and movmatrix, with the PTX ISA's fragment layouts: in an 8x8 tile, lane 4g + t holds row g, columns 2t
// and 2t + 1.
#include "kernels/cuda/device/ptx.cuh"

namespace {

struct MmaLane {
    float *d;
    const uint32_t *a;
    uint32_t b[2];
};

float half_of(uint32_t pair, int half) { return __uint_as_float(pair >> 16 * half << 16); }

void multiply(void *const slots[32]) {
    float a[16][16], b[16][8], product[16][8] = {};
    for (int lane = 0; lane < 32; lane++) {
        const MmaLane &in = *static_cast<MmaLane *>(slots[lane]);
        for (int half = 0; half < 2; half++) {
            int g = lane / 4, k = lane % 4 * 2 + half;
            for (int i = 0; i < 4; i++) a[g + i % 2 * 8][k + i / 2 * 8] = half_of(in.a[i], half);
            for (int i = 0; i < 2; i++) b[k + i * 8][g] = half_of(in.b[i], half);
        }
    }
    for (int m = 0; m < 16; m++)
        for (int k = 0; k < 16; k++)
            for (int n = 0; n < 8; n++) product[m][n] += a[m][k] * b[k][n];
    for (int lane = 0; lane < 32; lane++)
        for (int i = 0; i < 4; i++)
            static_cast<MmaLane *>(slots[lane])->d[i] += product[lane / 4 + i / 2 * 8][lane % 4 * 2 + i % 2];
}

struct LoadLane {
    uint32_t *tiles;
    const void *row;
};

template <bool Transposed>
void load_tiles(void *const slots[32]) {
    for (int i = 0; i < 4; i++) {
        uint16_t tile[8][8];
        for (int r = 0; r < 8; r++) {
            const void *row = static_cast<LoadLane *>(slots[8 * i + r])->row;
            emulator::require_aligned(row, 16, "ldmatrix from a misaligned row");
            memcpy(tile[r], row, 16);
        }
        for (int lane = 0; lane < 32; lane++) {
            int g = lane / 4, c = lane % 4 * 2;
            static_cast<LoadLane *>(slots[lane])->tiles[i] =
                Transposed ? tile[c][g] | uint32_t(tile[c + 1][g]) << 16 : tile[g][c] | uint32_t(tile[g][c + 1]) << 16;
        }
    }
}

template <typename Lane>
void whole_warp(Lane own, void (*combine)(void *const[32])) {
    emulator::rendezvous(~0u, &own, combine);
}

}  // namespace

void mma_bf16(float (&d)[4], const uint32_t (&a)[4], uint32_t b0, uint32_t b1) {
    emulator::require_ampere("mma in bf16 needs compute capability 8.0");
    whole_warp(MmaLane{d, a, {b0, b1}}, multiply);
}
void ldmatrix_x4(uint32_t (&tiles)[4], const void *row) { whole_warp(LoadLane{tiles, row}, load_tiles<false>); }
void ldmatrix_x4_trans(uint32_t (&tiles)[4], const void *row) { whole_warp(LoadLane{tiles, row}, load_tiles<true>); }

uint32_t movmatrix_trans(uint32_t tile) {
    const uint64_t *of = emulator::exchange(~0u, tile).of;
    int g = emulator::lane() / 4, c = emulator::lane() % 4 * 2;
    auto element = [&](int row, int column) { return uint32_t(of[4 * row + column / 2] >> column % 2 * 16 & 0xffff); };
    return element(c, g) | element(c + 1, g) << 16;
}
