// Reading a kernel_core.QuantizedWeight. Its fields come from its __dict__, so that no Python code runs: that could
// resize a tensor that has already been checked.
#include "runtime/python.h"

#include <cstring>

namespace kc {
namespace {

struct QuantizedClass {
  PyTypeObject* type;
  PyObject *codes, *scales, *shape, *bits, *group_size, *version;
} quantized_class;

const char* dotted(const char* name, const char* field, Arena& scratch) {
  const size_t first = std::strlen(name), second = std::strlen(field) + 1;
  auto* text = static_cast<char*>(scratch.take(first + second, 1));
  std::memcpy(text, name, first);
  std::memcpy(text + first, field, second);
  return text;
}

}  // namespace

void import_quantized_weight() {
  const Owned core(checked(PyImport_ImportModule("kernel_core")));
  PyObject* type = checked(PyObject_GetAttrString(core.get(), "QuantizedWeight"));
  if (!PyType_Check(type)) raise(PyExc_ImportError, "kernel_core.QuantizedWeight is not a class");
  const auto key = [](const char* name) { return checked(PyUnicode_InternFromString(name)); };
  quantized_class = {reinterpret_cast<PyTypeObject*>(type), key("codes"), key("scales"), key("shape"), key("bits"),
                     key("group_size"), key("version")};
}

bool Call::is_quantized(const char* name) { return PyObject_TypeCheck(argument(name), quantized_class.type); }

QuantizedFields Call::quantized(const char* name) {
  PyObject* object = argument(name);
  if (!PyObject_TypeCheck(object, quantized_class.type)) wrong_type(name, "a kernel_core.QuantizedWeight", object);
  const Owned fields(checked(PyObject_GenericGetDict(object, nullptr)));
  const auto field = [&](PyObject* key) {
    PyObject* value = PyDict_GetItem(fields.get(), key);
    if (!value) raise(PyExc_ValueError, "%s: %s has no %U", signature_.op, name, key);
    return value;
  };
  const auto count = [&](PyObject* value, PyObject* key) {
    int overflow = 0;
    const int64_t result = PyLong_Check(value) ? PyLong_AsLongLongAndOverflow(value, &overflow) : -1;
    if (result < 0) raise(PyExc_ValueError, "%s: %s.%U must hold ints from 0 to 2**63 - 1", signature_.op, name, key);
    return result;
  };
  const QuantizedClass& keys = quantized_class;
  PyObject* shape = field(keys.shape);
  if (!PyTuple_Check(shape) || PyTuple_GET_SIZE(shape) != 2) fail("%s.shape must be a tuple (outputs, inputs)", name);
  return {input(field(keys.codes), dotted(name, ".codes", scratch), kU8),
          input(field(keys.scales), dotted(name, ".scales", scratch), kBF16),
          count(PyTuple_GET_ITEM(shape, 0), keys.shape),
          count(PyTuple_GET_ITEM(shape, 1), keys.shape),
          count(field(keys.bits), keys.bits),
          count(field(keys.group_size), keys.group_size),
          count(field(keys.version), keys.version)};
}

}  // namespace kc
