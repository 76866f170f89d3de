#include "rope.h"

#include <math.h>
#include <stdlib.h>

// Where the pair is, as a real number, that turns so many times over the original positions.
static double pair_with_turns(rope_config c, double width, double turns) {
    return width / 2 * log(c.original_positions / (2 * M_PI * turns)) / log(c.base);
}

// From 0 or less for a pair that is kept, to 1 or more for one that is stretched.
static double stretch(rope_config c, double width, double pair, double frequency) {
    if (c.type == ROPE_LLAMA3)
        return (c.fast_turns - frequency * c.original_positions / (2 * M_PI)) / (c.fast_turns - c.slow_turns);
    if (c.type != ROPE_YARN) return c.type == ROPE_LINEAR;
    double first = pair_with_turns(c, width, c.fast_turns), last = pair_with_turns(c, width, c.slow_turns);
    first = fmax(c.truncate ? floor(first) : first, 0);
    last = fmin(c.truncate ? ceil(last) : last, width - 1);
    return (pair - first) / (last == first ? 1e-3 : last - first);
}

sp_tensor *rope_frequencies(rope_config c, int64_t head_width) {
    float *frequencies = calloc(head_width / 2, sizeof *frequencies);
    if (!frequencies) return sp_fail("out of memory");
    for (int pair = 0; pair < head_width / 2; pair++) {
        const double plain = pow(c.base, -2.0 * pair / (double)head_width);
        const double share = fmin(fmax(stretch(c, (double)head_width, pair, plain), 0), 1);
        frequencies[pair] = (float)(share > 0 ? plain * (1 - share + share / c.factor) : plain);
    }
    sp_tensor *result = sp_from_array(frequencies, SP_SHAPE(head_width / 2), SP_F32);
    free(frequencies);
    return result;
}

sp_tensor *rope_rotate(sp_tensor *x, sp_tensor *frequencies, sp_tensor *positions) {
    if (!frequencies) return x;
    sp_rotary_options options = sp_rotary_options_defaults(sp_size(x, -1));
    options.frequencies = frequencies;
    options.positions = positions;
    return sp_rotary_with(x, options);
}
