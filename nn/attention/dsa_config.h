// The sizes that follow from a DSA block's config.
#ifndef SPOOL_NN_ATTENTION_DSA_CONFIG_H
#define SPOOL_NN_ATTENTION_DSA_CONFIG_H

#include <math.h>

#include "spool_attention.h"

static inline int64_t spi_dsa_key_width(sp_dsa_config config) { return config.dsa_dim + config.dsa_tail_dim; }

static inline int64_t spi_dsa_mlp_width(sp_dsa_config config) {
    return (int64_t)floor((double)config.hidden * config.mlp_ratio + 0.5);
}

#endif
