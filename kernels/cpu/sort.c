// A radix sort of keys, with their positions. A top-k sorts only the few that can still be among the best.
#include "kernels/sort.h"

#include "kernels/cpu/real.h"

#ifdef REAL_IS_FLOAT
typedef uint32_t sort_key;
#else
typedef uint64_t sort_key;
#endif

ALWAYS_INLINE sort_key key_of(real x, bool descending) {
    sort_key key = _Generic(x, float : spk_key_of_f32, double : spk_key_of_f64, int64_t : spk_key_of_i64)(x);
    return key ^ ((sort_key)0 - descending);
}

enum { DIGITS = sizeof(sort_key), LONGEST_INSERTION = 12 * DIGITS, GLANCE = 32 };

typedef struct {
    sort_key *keys;
    int64_t *positions;
} list;

// Into the first `length` of a sorted list, after its equals.
ALWAYS_INLINE void insert(list sorted, int64_t length, sort_key key, int64_t position) {
    for (; length > 0 && sorted.keys[length - 1] > key; length--) {
        sorted.keys[length] = sorted.keys[length - 1];
        sorted.positions[length] = sorted.positions[length - 1];
    }
    sorted.keys[length] = key;
    sorted.positions[length] = position;
}

// A byte at a time from the lowest, back and forth between the two lists. Returns the one that has the result.
static list radix_sort(list from, list to, int64_t length) {
    int64_t places[DIGITS][256] = {0};
    for (int64_t i = 0; i < length; i++) {
        sort_key key = from.keys[i];
        for (int digit = 0; digit < DIGITS; digit++) places[digit][key >> 8 * digit & 255]++;
    }
    for (int digit = 0; digit < DIGITS; digit++) {
        int64_t *place = places[digit];
        if (place[from.keys[0] >> 8 * digit & 255] == length) continue;
        for (int64_t byte = 0, below = 0; byte < 256; byte++) {
            below += place[byte];
            place[byte] = below - place[byte];
        }
        for (int64_t i = 0; i < length; i++) {
            int64_t at = place[from.keys[i] >> 8 * digit & 255]++;
            to.keys[at] = from.keys[i];
            to.positions[at] = from.positions[i];
        }
        list sorted = to;
        to = from;
        from = sorted;
    }
    return from;
}

// Leaves the least `count` at the front, sorted.
static void sort_list(list all, list spare, int64_t length, int64_t count) {
    if (length <= LONGEST_INSERTION) {
        for (int64_t i = 1; i < length; i++) insert(all, i, all.keys[i], all.positions[i]);
    } else if (radix_sort(all, spare, length).keys != all.keys) {
        memcpy(all.keys, spare.keys, (size_t)count * sizeof *all.keys);
        memcpy(all.positions, spare.positions, (size_t)count * sizeof *all.positions);
    }
}

// How many the lists hold. A short one is kept sorted; a long one takes newcomers at its end until it is full.
static int64_t room_for(int64_t length, int64_t count) {
    return count <= LONGEST_INSERTION ? count : spi_min(length, 3 * count);
}

static void sort_row(const real *x, int64_t length, bool descending, int64_t count, list best, list spare) {
    const int64_t room = room_for(length, count);
    for (int64_t i = 0; i < room; i++) best.keys[i] = key_of(x[i], descending), best.positions[i] = i;
    sort_list(best, spare, room, count);
    int64_t held = count;
    for (int64_t first = room; first < length; first += GLANCE) {
        const sort_key bound = best.keys[count - 1];
        const int glanced = (int)spi_min(GLANCE, length - first);
        uint32_t below = 0;
        for (int i = 0; i < glanced; i++) below |= (uint32_t)(key_of(x[first + i], descending) < bound) << i;
        for (; below; below &= below - 1) {
            const int64_t position = first + __builtin_ctz(below);
            const sort_key key = key_of(x[position], descending);
            if (room == count) {
                if (key < best.keys[count - 1]) insert(best, count - 1, key, position);
                continue;
            }
            best.keys[held] = key, best.positions[held++] = position;
            if (held == room) sort_list(best, spare, held, count), held = count;
        }
    }
    if (held > count) sort_list(best, spare, held, count);
}

static void argsort(const spi_view *x, bool descending, int64_t count, spi_memory order_memory) {
    const int64_t rows = x->size[0], length = x->size[1], room = room_for(length, count);
    if (rows == 0 || count == 0) return;
    const int threads = rows * length >= PARALLEL_ELEMENTS / 8 ? (int)spi_min(rows, omp_get_max_threads()) : 1;
    // A list of just `count` has its positions in the result. Threads share no cache line.
    const int64_t stride = spi_round_up(room, 32), lists = room == count ? 1 : 2;
    sort_key *keys = spk_scratch(SP_CPU, (size_t)(2 * stride * threads) * sizeof *keys);
    int64_t *positions = spk_scratch(SP_CPU, (size_t)(lists * stride * threads) * sizeof *positions);
    if (!keys || !positions) return;
#pragma omp parallel for num_threads(threads)
    for (int64_t row = 0; row < rows; row++) {
        int64_t *order = (int64_t *)spi_address(order_memory) + row * count;
        list spare = {keys + 2 * stride * omp_get_thread_num(), positions + lists * stride * omp_get_thread_num()};
        list best = {spare.keys + stride, room == count ? order : spare.positions + stride};
        sort_row((const real *)spk_data(x) + row * length, length, descending, count, best, spare);
        if (room > count) memcpy(order, best.positions, (size_t)count * sizeof *order);
    }
}

CPU_KERNELS(sort) = {argsort};
