// spool: tensors, a gradient tape and fused attention for C and C++. This is the one header to include; the headers
// below are the reference, and spool_tensor.h starts with the rules that hold for every call.
//
// A program written for one release compiles with the later ones, if it takes each config and options struct from its
// _defaults function and then sets fields by name. Structs and enums grow only at the end. Structs are passed by value,
// so one that grows changes the soname, and a compiled program goes on using the library that it was linked with.
#ifndef SPOOL_H
#define SPOOL_H

#define SP_VERSION_MAJOR 0
#define SP_VERSION_MINOR 2
#define SP_VERSION_PATCH 0

#include "spool_tensor.h"  // errors, scopes, settings, devices, tensors

#include "spool_conv_ops.h"  // convolution, pooling, batch norm
#include "spool_dlpack.h"    // tensors shared with other libraries
#include "spool_inspect.h"   // printing, the gradient check, pictures, the profiler
#include "spool_modes.h"     // recomputation, captured steps
#include "spool_ops.h"       // the ops
#include "spool_tape.h"      // gradients, custom ops

#include "spool_archive.h"    // checkpoints
#include "spool_attention.h"  // dense and sparse attention, and their layers
#include "spool_conv.h"       // the layers of convolutional networks
#include "spool_data.h"       // .npy files, batches
#include "spool_grid.h"       // grid memory and its layer
#include "spool_nn.h"         // modules, layers, optimisers
#include "spool_ranks.h"      // training in many processes

#endif
