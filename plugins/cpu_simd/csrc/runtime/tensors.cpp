// Reading torch tensors into checked views, and allocating outputs.
#include "runtime/python.h"

#include <sys/mman.h>

#include <algorithm>
#include <cstring>
#include <stdexcept>

#include "runtime/shortcuts.h"

namespace kc {

Torch torch;

namespace {

struct DTypeInfo {
  DType dtype;
  const char* name;
  uint8_t type_code, bits;
  PyObject* object;
  int32_t torch_code = -1;
};

DTypeInfo dtypes[] = {
    {kF32, "float32", dlpack::kFloat, 32, nullptr}, {kBF16, "bfloat16", dlpack::kBFloat, 16, nullptr},
    {kF16, "float16", dlpack::kFloat, 16, nullptr}, {kF64, "float64", dlpack::kFloat, 64, nullptr},
    {kI8, "int8", dlpack::kInt, 8, nullptr},        {kU8, "uint8", dlpack::kUInt, 8, nullptr},
    {kI16, "int16", dlpack::kInt, 16, nullptr},     {kI32, "int32", dlpack::kInt, 32, nullptr},
    {kI64, "int64", dlpack::kInt, 64, nullptr},     {kBool, "bool", dlpack::kBoolean, 8, nullptr},
};

std::string describe(DTypes allowed) {
  std::string text;
  for (const auto& info : dtypes)
    if (allowed & info.dtype) text += (text.empty() ? "" : " or ") + std::string(info.name);
  return text;
}

PyObject* attribute(PyObject* object, const char* name) { return checked(PyObject_GetAttrString(object, name)); }

int64_t to_integer(PyObject* result) {
  const int64_t value = PyLong_AsLongLong(Owned(checked(result)).get());
  if (value == -1 && PyErr_Occurred()) throw PythonError{};
  return value;
}

// malloc takes large blocks fresh from the OS, and faulting one in 4 KB at a time costs more than filling it. The
// advice covers only whole huge pages inside the output, all of which is about to be written, so it wastes no memory.
void advise_huge_pages([[maybe_unused]] const View& output) {
#ifdef MADV_HUGEPAGE
  constexpr uintptr_t kHugePage = 2 << 20;
  const uintptr_t start = reinterpret_cast<uintptr_t>(output.data), bytes = output.numel * output.itemsize;
  if (bytes < 2 * kHugePage) return;
  const uintptr_t first = (start + kHugePage - 1) & -kHugePage, last = (start + bytes) & -kHugePage;
  madvise(reinterpret_cast<void*>(first), last - first, MADV_HUGEPAGE);  // a refusal costs only speed
#endif
}

int64_t storage_offset(PyObject* tensor) {
  int64_t elements;
  if (shortcuts::storage_offset(tensor, &elements)) return elements;
  return to_integer(PyObject_CallOneArg(torch.storage_offset, tensor));
}

int64_t storage_size(PyObject* tensor) {
  int64_t bytes;
  if (shortcuts::storage_size(tensor, &bytes)) return bytes;
  const Owned storage(checked(PyObject_CallOneArg(torch.untyped_storage, tensor)));
  return to_integer(PyObject_CallOneArg(torch.nbytes, storage.get()));
}

// DLPack reports int1 to int7 as int8, and uint1 to uint7 as uint8.
bool is_narrower(PyObject* tensor, const DTypeInfo& info) {
  if (info.dtype != kI8 && info.dtype != kU8) return false;
  int32_t code;
  if (info.torch_code >= 0 && shortcuts::dtype(tensor, &code)) return code != info.torch_code;
  return Owned(attribute(tensor, "dtype")).get() != info.object;
}

// Null for a large or empty output. The shortcut saves a microsecond, and logs a failure instead of raising it.
PyObject* small_output(const DTypeInfo& info, int rank, const int64_t* shape, Arena& scratch) {
  constexpr int64_t kMostElements = 1 << 20;
  auto* strides = static_cast<int64_t*>(scratch.take(rank, sizeof(int64_t)));
  int64_t numel = 1;
  for (int d = rank - 1; d >= 0; --d) {
    strides[d] = numel;
    if (shape[d] < 1 || shape[d] > kMostElements || (numel *= shape[d]) > kMostElements) return nullptr;
  }
  return shortcuts::empty(info.torch_code, rank, shape, strides);
}

PyObject* any_output(const DTypeInfo& info, int rank, const int64_t* shape) {
  const Owned sizes(checked(PyTuple_New(rank)));
  for (int d = 0; d < rank; ++d) PyTuple_SET_ITEM(sizes.get(), d, checked(PyLong_FromLongLong(shape[d])));
  PyObject* args[] = {sizes.get(), info.object, torch.cpu};
  return checked(PyObject_Vectorcall(torch.empty, args, 1, torch.empty_keywords));
}

}  // namespace

void import_torch() {
  const Owned module(checked(PyImport_ImportModule("torch")));
  torch.tensor_type = attribute(module.get(), "Tensor");
  PyObject* capsule = attribute(torch.tensor_type, "__dlpack_c_exchange_api__");
  auto* api = static_cast<const dlpack::ExchangeApi*>(PyCapsule_GetPointer(capsule, "dlpack_exchange_api"));
  if (!api) throw PythonError{};
  while (api && api->major != dlpack::kMajorVersion) api = api->older;
  if (!api || !api->read_tensor)
    raise(PyExc_ImportError, "this torch lacks version %u of the DLPack exchange API", dlpack::kMajorVersion);
  torch.read_tensor = api->read_tensor;
  torch.parameter_type = attribute(Owned(attribute(module.get(), "nn")).get(), "Parameter");
  torch.is_neg = attribute(torch.tensor_type, "is_neg");
  torch.storage_offset = attribute(torch.tensor_type, "storage_offset");
  torch.untyped_storage = attribute(torch.tensor_type, "untyped_storage");
  torch.nbytes = attribute(Owned(attribute(module.get(), "UntypedStorage")).get(), "nbytes");
  torch.empty = attribute(module.get(), "empty");
  torch.empty_keywords = checked(
      Py_BuildValue("(NN)", PyUnicode_InternFromString("dtype"), PyUnicode_InternFromString("device")));
  torch.cpu = checked(PyObject_CallMethod(module.get(), "device", "s", "cpu"));
  torch.get_num_threads = attribute(module.get(), "get_num_threads");
  shortcuts::find();
  for (auto& info : dtypes) {
    info.object = attribute(module.get(), info.name);
    info.torch_code = shortcuts::dtype_code(info.name);
  }
}

View Call::read(PyObject* object, const char* name, DTypes allowed) {
  auto* type = reinterpret_cast<PyObject*>(Py_TYPE(object));
  if (type != torch.tensor_type && type != torch.parameter_type) wrong_type(name, "a plain torch.Tensor", object);
  dlpack::Tensor raw;
  if (torch.read_tensor(object, &raw) != 0)
    fail("%s must be a dense CPU tensor, not a meta, sparse, nested, quantized or wrapped one", name);
  if (raw.device_type != dlpack::kCpu && raw.device_type != dlpack::kCudaPinned &&
      raw.device_type != dlpack::kRocmPinned)
    fail("%s must be on the CPU", name);
  const auto* info = std::find_if(std::begin(dtypes), std::end(dtypes), [&](const DTypeInfo& candidate) {
    return candidate.type_code == raw.type_code && candidate.bits == raw.bits && raw.lanes == 1;
  });
  if (info == std::end(dtypes) || !(allowed & info->dtype) || is_narrower(object, *info))
    raise(PyExc_TypeError, "%s: %s must be %s, got %S", signature_.op, name, describe(allowed).c_str(),
          Owned(attribute(object, "dtype")).get());

  // Sizes are copied because another thread may reshape the tensor while the GIL is released.
  auto* shape = static_cast<int64_t*>(scratch.take(2 * int64_t{raw.rank}, sizeof(int64_t)));
  int64_t* strides = shape + raw.rank;
  const int itemsize = raw.bits / 8;
  int64_t numel = std::count(raw.shape, raw.shape + raw.rank, 0) == 0;
  for (int d = raw.rank - 1; d >= 0; --d) {
    shape[d] = raw.shape[d];
    const int64_t stride = numel == 0 || shape[d] == 1 ? 0 : raw.strides ? raw.strides[d] : numel;
    if (stride < 0 || __builtin_mul_overflow(stride, itemsize, &strides[d]) ||
        __builtin_mul_overflow(numel, shape[d], &numel))
      fail("%s has sizes or strides out of range", name);
  }
  return {name, static_cast<char*>(raw.data) + raw.byte_offset, info->dtype, itemsize, raw.rank, numel, shape, strides};
}

// A storage can be shrunk or freed under its tensors, which keep their shapes and offsets.
void Call::require_storage(PyObject* object, const View& view) {
  int64_t start, end;
  bool overflow = __builtin_mul_overflow(storage_offset(object), view.itemsize, &start);
  overflow |= __builtin_add_overflow(start, view.itemsize, &end);
  for (int d = 0; d < view.rank; ++d) {
    int64_t span;
    overflow |= __builtin_mul_overflow(view.shape[d] - 1, view.strides[d], &span);
    overflow |= __builtin_add_overflow(end, span, &end);
  }
  if (!view.data || reinterpret_cast<intptr_t>(view.data) == start) fail("%s has no storage to read", view.name);
  const int64_t size = storage_size(object);
  if (overflow || end > size)
    fail("%s reaches beyond its storage of %lld bytes", view.name, static_cast<long long>(size));
}

View Call::tensor(const char* name, DTypes allowed) { return input(argument(name), name, allowed); }

View Call::input(PyObject* object, const char* name, DTypes allowed) {
  const View view = read(object, name, allowed);
  if (view.numel == 0) return view;
  require_storage(object, view);
  if (Owned(checked(PyObject_CallOneArg(torch.is_neg, object))).get() != Py_False)
    fail("%s is lazily negated; call resolve_neg() on it", name);
  return view;
}

View Call::optional_tensor(const char* name, DTypes allowed) { return is_none(name) ? View{} : tensor(name, allowed); }

View Call::output(DType dtype, int rank, const int64_t* shape) {
  if (output_count_ == kMaxOutputs) throw std::logic_error("a kernel exceeds kMaxOutputs");
  const auto* info = std::find_if(std::begin(dtypes), std::end(dtypes), [&](auto& i) { return i.dtype == dtype; });
  PyObject* object = small_output(*info, rank, shape, scratch);
  if (!object) object = any_output(*info, rank, shape);
  outputs_[output_count_++] = object;

  // A torch mode can make torch.empty return anything.
  const View view = read(object, "the output of torch.empty", dtype);
  require_shape(view, rank, shape);
  if (view.numel && (!view.data || !is_contiguous(view))) fail("torch.empty did not return contiguous memory");
  advise_huge_pages(view);
  return view;
}

View Call::output_like(const View& view) { return output(view.dtype, view.rank, view.shape); }

PyObject* Call::result() {
  if (output_count_ == 0) Py_RETURN_NONE;
  if (output_count_ == 1) return Py_NewRef(outputs_[0]);
  PyObject* tuple = checked(PyTuple_New(output_count_));
  for (int i = 0; i < output_count_; ++i) PyTuple_SET_ITEM(tuple, i, Py_NewRef(outputs_[i]));
  return tuple;
}

}  // namespace kc
