// Reading a tensor's metadata through the DLPack exchange API, so that one build serves every torch version.
#pragma once

#include <Python.h>
#include <stdint.h>

typedef struct {
  void *data;
  int32_t device_type, device_index, rank;
  uint8_t type_code, bits;
  uint16_t lanes;
  const int64_t *shape, *strides;
  uint64_t byte_offset;
} DLTensor;

typedef struct ExchangeApi {
  uint32_t major, minor;
  const struct ExchangeApi *older;
  void *unused[3];
  int (*read_tensor)(void *object, DLTensor *out);
} ExchangeApi;

enum { DL_CPU = 1, DL_CUDA = 2, DL_ROCM = 10, DL_COMPLEX = 5 };

static int (*read_tensor)(void *, DLTensor *);

// Gives 0, with an ImportError, if there is none.
static int find_reader(PyObject *tensor_type) {
  PyObject *capsule = PyObject_GetAttrString(tensor_type, "__dlpack_c_exchange_api__");
  const ExchangeApi *api = capsule ? PyCapsule_GetPointer(capsule, "dlpack_exchange_api") : NULL;
  Py_XDECREF(capsule);
  while (api && api->major != 1) api = api->older;
  if (api && (read_tensor = api->read_tensor)) return 1;
  PyErr_SetString(PyExc_ImportError, "this torch lacks version 1 of the DLPack exchange API");
  return 0;
}
