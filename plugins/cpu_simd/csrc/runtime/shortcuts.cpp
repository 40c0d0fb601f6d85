#include "runtime/shortcuts.h"

#include <dlfcn.h>

namespace kc::shortcuts {
namespace {

// A handle of torch's stable C interface points at an at::Tensor, which is one pointer. Zero means success.
using Handle = void**;
struct Functions {
  int32_t (*storage_offset)(Handle, int64_t*);
  int32_t (*storage_size)(Handle, int64_t*);
  int32_t (*dtype)(Handle, int32_t*);
  int32_t (*empty)(int64_t rank, const int64_t* shape, const int64_t* strides, int32_t dtype, int32_t device_type,
                   int32_t device_index, Handle* result);
  int32_t (*release)(Handle);
  int32_t (*cpu)();
  PyObject* (*wrap)(Handle);  // THPVariable_Wrap(const at::TensorBase&), as every C++ extension calls it
} functions;

void* library = nullptr;  // null while the shortcuts are off

// A Python tensor's first field is its at::Tensor.
Handle handle_of(PyObject* tensor) { return reinterpret_cast<Handle>(tensor + 1); }

template <class Function>
bool look_up(const char* name, Function& function) {
  function = reinterpret_cast<Function>(dlsym(library, name));
  return function != nullptr;
}

// Wraps a tensor and finds it again where handle_of looks, so that another layout is noticed and never followed.
bool layout_is_known() {
  const int64_t one = 1;
  const int32_t dtype = dtype_code("float32");
  Handle made;
  if (dtype < 0 || functions.empty(1, &one, &one, dtype, functions.cpu(), -1, &made) != 0) return false;
  const Owned tensor(checked(functions.wrap(made)));
  const bool found = *handle_of(tensor.get()) == *made;
  functions.release(made);
  return found;
}

}  // namespace

void find() {
  // DLPack's reader lies in libtorch_python, and a search of that library covers those that it depends on.
  Dl_info place;
  if (!dladdr(reinterpret_cast<void*>(torch.read_tensor), &place)) return;
  library = dlopen(place.dli_fname, RTLD_LAZY | RTLD_NOLOAD);
  const bool usable = library && look_up("aoti_torch_get_storage_offset", functions.storage_offset) &&
                      look_up("aoti_torch_get_storage_size", functions.storage_size) &&
                      look_up("aoti_torch_get_dtype", functions.dtype) &&
                      look_up("aoti_torch_empty_strided", functions.empty) &&
                      look_up("aoti_torch_delete_tensor_object", functions.release) &&
                      look_up("aoti_torch_device_type_cpu", functions.cpu) &&
                      look_up("_Z16THPVariable_WrapRKN2at10TensorBaseE", functions.wrap) && layout_is_known();
  if (!usable) library = nullptr;
}

bool storage_offset(PyObject* tensor, int64_t* elements) {
  return library && functions.storage_offset(handle_of(tensor), elements) == 0;
}

bool storage_size(PyObject* tensor, int64_t* bytes) {
  return library && functions.storage_size(handle_of(tensor), bytes) == 0;
}

bool dtype(PyObject* tensor, int32_t* code) { return library && functions.dtype(handle_of(tensor), code) == 0; }

int32_t dtype_code(const char* name) {
  int32_t (*code)();
  return library && look_up((std::string("aoti_torch_dtype_") + name).c_str(), code) ? code() : -1;
}

PyObject* empty(int32_t dtype_code, int rank, const int64_t* shape, const int64_t* strides) {
  Handle made;
  if (!library || dtype_code < 0 || functions.empty(rank, shape, strides, dtype_code, functions.cpu(), -1, &made) != 0)
    return nullptr;
  const std::unique_ptr<void*, int32_t (*)(Handle)> owner(made, functions.release);
  return checked(functions.wrap(made));
}

}  // namespace kc::shortcuts
