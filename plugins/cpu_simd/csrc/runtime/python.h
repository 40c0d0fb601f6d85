// The runtime's own view of Python and torch. Kernels include api.h instead.
#pragma once

#define PY_SSIZE_T_CLEAN
#include <Python.h>

#include <memory>
#include <string>
#include <vector>

#include "runtime/api.h"
#include "runtime/dlpack.h"
#include "runtime/targets.h"

namespace kc {

// Thrown once a Python exception has been set.
struct PythonError {};

struct Release {
  void operator()(PyObject* object) const { Py_DECREF(object); }
};
using Owned = std::unique_ptr<PyObject, Release>;

inline PyObject* checked(PyObject* object) {
  if (!object) throw PythonError{};
  return object;
}

template <class... Values>
[[noreturn]] void raise(PyObject* type, const char* format, Values... values) {
  PyErr_Format(type, format, values...);
  throw PythonError{};
}

struct Parameter {
  std::string name;
  PyObject* keyword;   // interned
  PyObject* fallback;  // the default; null if required
};

struct Signature {
  const char* op;
  std::vector<Parameter> parameters;
  size_t positional;
};

Signature parse_signature(const KernelDefinition& definition);

// Looked up once and kept for the life of the process.
struct Torch {
  dlpack::ReadTensor read_tensor;
  PyObject *tensor_type, *parameter_type;
  PyObject *is_neg, *storage_offset, *untyped_storage, *nbytes;
  PyObject *empty, *empty_keywords, *cpu;
  PyObject* get_num_threads;
};
extern Torch torch;
void import_torch();
void import_quantized_weight();

void watch_for_forks();

}  // namespace kc
