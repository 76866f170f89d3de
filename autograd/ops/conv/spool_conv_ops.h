// The ops of convolutional networks. Programs include <spool.h>, which includes this.
//
// They take floats [B, C, L] or [B, C, H, W] in any view. Their results have those axes too, but lie in memory with the
// channels last, as in PyTorch's channels_last. Pointwise ops, casts and concat keep that order, so a chain of layers
// never transposes. sp_to_array and sp_contiguous give the usual one.
//
// A pair of numbers is for the height and the width. With one axis, its second is not read.
#ifndef SPOOL_CONV_OPS_H
#define SPOOL_CONV_OPS_H

#include "spool_ops.h"

SP_PUBLIC_BEGIN

// ---- Convolution ----

typedef struct {
    int64_t stride[2];
    int64_t padding[2];         // zeros on both sides
    int64_t dilation[2];        // 1
    int64_t output_padding[2];  // 0. For the transpose: added to the result's size; below the stride or the dilation.
    int64_t groups;             // 1
} sp_conv_options;

sp_conv_options sp_conv_options_defaults(int64_t stride, int64_t padding);
// conv1d or conv2d. weight [out, C / groups, kernel...], bias [out] or NULL -> [B, out, ...]. An axis of size n gives
// (n + 2 padding - dilation (kernel - 1) - 1) / stride + 1. Mixed precision casts x and the weight.
sp_tensor *sp_apply_conv(sp_tensor *x, sp_tensor *weight, sp_tensor *bias, sp_conv_options options);
// conv_transpose1d or 2d, with a weight [C, out / groups, kernel...]. An axis of size n gives
// (n - 1) stride - 2 padding + dilation (kernel - 1) + output_padding + 1.
sp_tensor *sp_apply_conv_transpose(sp_tensor *x, sp_tensor *weight, sp_tensor *bias, sp_conv_options options);

// ---- Pooling and upsampling ----

// Over windows that lie side by side; what is left at the edges is dropped. NaN is the largest, and the first of tied
// maxima gets the gradient.
sp_tensor *sp_max_pool(sp_tensor *x, int64_t kernel_size);
sp_tensor *sp_avg_pool(sp_tensor *x, int64_t kernel_size);

typedef struct {
    int64_t kernel_size[2];
    int64_t stride[2];
    int64_t padding[2];  // at most half the kernel's size. It counts in an average, as zeros.
} sp_pool_options;

sp_pool_options sp_pool_options_defaults(int64_t kernel_size, int64_t stride, int64_t padding);
sp_tensor *sp_max_pool_with(sp_tensor *x, sp_pool_options options);
sp_tensor *sp_avg_pool_with(sp_tensor *x, sp_pool_options options);

// Repeats each pixel `scale` times along each axis after the channels.
sp_tensor *sp_upsample_nearest(sp_tensor *x, int64_t scale);
// The same to any size of those axes, smaller too: interpolate(x, size, mode="nearest").
sp_tensor *sp_upsample_nearest_to(sp_tensor *x, sp_shape size);

// ---- Norms of x [B, C, ...], with any axes after the channels or none. weight and bias are [C] or NULL. ----

typedef struct {
    bool training;    // whether to use the batch's mean and variance, and move the running ones towards them
    double momentum;  // 0.1: how far they move
    double eps;       // 1e-5
    // NULL. Floats [C], which only training can do without, and an i64 without axes that counts the batches. Training
    // writes to them, though not again when sp_recompute repeats it.
    sp_tensor *running_mean, *running_var, *num_batches_tracked;
    // NULL and false. For relu(norm(x) + residual) in the same pass; the residual has the shape of x.
    sp_tensor *residual;
    bool relu;
} sp_batch_norm_options;

sp_batch_norm_options sp_batch_norm_options_defaults(bool training);
// Each channel over all else. It computes in f32 at least, but the result keeps the dtype of x, as in PyTorch.
sp_tensor *sp_apply_batch_norm(sp_tensor *x, sp_tensor *weight, sp_tensor *bias, sp_batch_norm_options options);
// Each of a sample's `groups` runs of channels, over those and the axes after. Under mixed precision the result is f32.
sp_tensor *sp_apply_group_norm(sp_tensor *x, int64_t groups, sp_tensor *weight, sp_tensor *bias, double eps);

SP_PUBLIC_END

#endif
