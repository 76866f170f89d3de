// The layers of convolutional networks. Programs include <spool.h>, which includes this. What spool_nn.h says of layers
// holds here, and spool_conv_ops.h has the shapes. Pooling and upsampling have no parameters, and are just ops.
#ifndef SPOOL_CONV_H
#define SPOOL_CONV_H

#include "spool_conv_ops.h"
#include "spool_nn.h"

SP_PUBLIC_BEGIN

// Conv1d, Conv2d, ConvTranspose1d and ConvTranspose2d: weight, and bias [out].
typedef struct sp_conv sp_conv;

typedef struct {
    int64_t in, out;  // channels, which divide into the groups
    int64_t kernel_size[2];
    int axes;         // 2, or 1
    bool transposed;  // false
    bool bias;        // true
    sp_conv_options options;
} sp_conv_config;

// In the order of nn.Conv2d's arguments.
sp_conv_config sp_conv_defaults(int64_t in, int64_t out, int64_t kernel_size, int64_t stride, int64_t padding);
sp_conv *sp_conv_new(sp_module *parent, const char *name, sp_conv_config config);
sp_tensor *sp_conv_forward(const sp_conv *layer, sp_tensor *x);

// weight and bias [channels], and the buffers running_mean, running_var and num_batches_tracked. PyTorch's eps is 1e-5,
// and its momentum 0.1.
typedef struct sp_batch_norm sp_batch_norm;
sp_batch_norm *sp_batch_norm_new(sp_module *parent, const char *name, int64_t channels, double eps, double momentum);
sp_tensor *sp_batch_norm_forward(const sp_batch_norm *layer, sp_tensor *x, bool training);
// relu(norm(x) + residual), in the same pass. The residual has the shape of x, or is NULL.
sp_tensor *sp_batch_norm_forward_relu(const sp_batch_norm *layer, sp_tensor *x, sp_tensor *residual, bool training);

// weight and bias [channels]. PyTorch's eps is 1e-5.
typedef struct sp_group_norm sp_group_norm;
sp_group_norm *sp_group_norm_new(sp_module *parent, const char *name, int64_t groups, int64_t channels, double eps);
sp_tensor *sp_group_norm_forward(const sp_group_norm *layer, sp_tensor *x);

SP_PUBLIC_END

#endif
