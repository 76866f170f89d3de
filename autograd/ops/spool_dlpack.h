// Tensors that are shared with other libraries, through DLPack. Programs include <spool.h>, which includes this.
//
// Nothing is copied, on the CPU or CUDA, and no gradient crosses. Only a program that looks into the structs needs
// dlpack.h. If spool was built without that header (1.0 or later), these calls are errors that say so.
//
// On a GPU, imported memory must be ready for the thread's stream. An export waits for that stream, unless it is the
// program's own (sp_use_stream). An importer's queued work must be done before it calls the deleter.
#ifndef SPOOL_DLPACK_H
#define SPOOL_DLPACK_H

#include "spool_tensor.h"

SP_PUBLIC_BEGIN

typedef struct DLManagedTensor DLManagedTensor;
typedef struct DLManagedTensorVersioned DLManagedTensorVersioned;

// Takes `managed` over, as sp_wrap_array does an array: its deleter runs once the last view or graph of the tensor has
// died, and never after a failure. Any strides will do. Negative ones, and read-only memory, make a copy.
sp_tensor *sp_from_dlpack(DLManagedTensor *managed);
sp_tensor *sp_from_dlpack_versioned(DLManagedTensorVersioned *managed);

// The result belongs to no scope, and keeps the memory of x alive until any thread calls its deleter. Later ops see
// what is written to it, but a backward pass cannot tell that a saved tensor was.
DLManagedTensor *sp_to_dlpack(sp_tensor *x);
DLManagedTensorVersioned *sp_to_dlpack_versioned(sp_tensor *x);

SP_PUBLIC_END

#endif
