// Torch's C functions for the storage check and for small outputs, which cost a fraction of its Python methods.
// They are looked up and tried once, at import. Where that fails, these functions decline and Python does the work.
#pragma once

#include "runtime/python.h"

namespace kc::shortcuts {

void find();

// For a plain tensor that DLPack has read. The size, in bytes, may be asked only if it has a storage.
bool storage_offset(PyObject* tensor, int64_t* elements);
bool storage_size(PyObject* tensor, int64_t* bytes);
bool dtype(PyObject* tensor, int32_t* code);

// Torch's number for a dtype, such as "float32"; negative if it is not known.
int32_t dtype_code(const char* name);
// A new CPU tensor, or null. Strides are in elements.
PyObject* empty(int32_t dtype_code, int rank, const int64_t* shape, const int64_t* strides);

}  // namespace kc::shortcuts
