// One call from Python: its stream and memory, the tensors that go in and out, and its error.
//
// The binding knows PyTorch only by a few Python callables, so one build serves every version of it.
#ifndef SPOOL_PYTHON_BINDING_CALL_H
#define SPOOL_PYTHON_BINDING_CALL_H

#define Py_LIMITED_API 0x030A0000
#include <Python.h>

#include "spool.h"

typedef struct {
    PyObject *empty_strided;  // borrowed: PyTorch's, for the call's device
    PyObject *storages;       // tensors of bytes, by their addresses: those in use that no result has yet
    PyObject *exception[3];   // the first that a callable raised
    PyThreadState *paused;    // while the GIL is released
    sp_scope scope;
} call;

// These two are PyArg_ParseTuple's converters: for a tensor or None, and for a float or None, which is NaN.
int read_tensor(PyObject *object, sp_tensor **x);
int read_scale(PyObject *object, double *scale);

// `context` is as native.py makes it. False if that is wrong; otherwise call_end must follow.
bool call_begin(call *self, PyObject *context);
void call_release_gil(call *self);
// Returns a tuple of the results, with None for NULL, or raises the call's error. Each result has a storage of its own,
// and is contiguous, unless its `like`, which may be NULL, has four axes and its tokens outside its heads: then so has
// the result.
PyObject *call_end(call *self, int count, sp_tensor **results, sp_tensor *const *like);

// The module's `connect(to_dlpack, data_ptr, new_result, uint8)`.
PyObject *connect_to_torch(PyObject *module, PyObject *parts);

#endif
