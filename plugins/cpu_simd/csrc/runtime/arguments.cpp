// Binding Python arguments to a kernel's parameters, and reading the scalar ones.
#include "runtime/python.h"

#include <cstdarg>
#include <cstring>
#include <sstream>
#include <stdexcept>

namespace kc {
namespace {

size_t find_keyword(const Signature& signature, PyObject* keyword) {
  const auto& parameters = signature.parameters;
  for (size_t i = 0; i < parameters.size(); ++i)
    if (parameters[i].keyword == keyword) return i;
  for (size_t i = 0; i < parameters.size(); ++i)
    if (PyUnicode_Compare(parameters[i].keyword, keyword) == 0) return i;
  raise(PyExc_TypeError, "%s: unexpected keyword argument %R", signature.op, keyword);
}

}  // namespace

Signature parse_signature(const KernelDefinition& definition) {
  const Owned ast(checked(PyImport_ImportModule("ast")));
  Signature signature{definition.op, {}, 0};
  bool keyword_only = false;
  std::istringstream text(definition.parameters);
  for (std::string item; std::getline(text >> std::ws, item, ',');) {
    if (item == "*") {
      keyword_only = true;
      continue;
    }
    const size_t equals = item.find('=');
    Parameter parameter{item.substr(0, equals), nullptr, nullptr};
    parameter.keyword = checked(PyUnicode_InternFromString(parameter.name.c_str()));
    if (equals != std::string::npos)
      parameter.fallback = checked(PyObject_CallMethod(ast.get(), "literal_eval", "s", item.c_str() + equals + 1));
    signature.parameters.push_back(parameter);
    signature.positional += !keyword_only;
  }
  if (signature.parameters.size() > kMaxParameters) throw std::logic_error("a kernel exceeds kMaxParameters");
  return signature;
}

Call::Call(const Signature& signature, PyObject* const* args, size_t positional, PyObject* keywords)
    : signature_(signature), output_count_(0) {
  const size_t count = signature.parameters.size();
  if (positional > signature.positional)
    raise(PyExc_TypeError, "%s: takes at most %zu positional arguments, got %zu", signature.op, signature.positional,
          positional);
  for (size_t i = 0; i < count; ++i) values_[i] = i < positional ? args[i] : nullptr;
  for (Py_ssize_t k = 0; keywords && k < PyTuple_GET_SIZE(keywords); ++k) {
    PyObject* keyword = PyTuple_GET_ITEM(keywords, k);
    PyObject*& value = values_[find_keyword(signature, keyword)];
    if (value) raise(PyExc_TypeError, "%s: got two values for %U", signature.op, keyword);
    value = args[positional + k];
  }
  for (size_t i = positional; i < count; ++i) {
    if (!values_[i]) values_[i] = signature.parameters[i].fallback;
    if (!values_[i]) raise(PyExc_TypeError, "%s: %U is required", signature.op, signature.parameters[i].keyword);
  }
}

Call::~Call() {
  // At interpreter exit, a daemon thread that asks for the GIL back is unwound through here without it.
  if (!Py_IsInitialized()) return;
  for (int i = 0; i < output_count_; ++i) Py_DECREF(outputs_[i]);
}

// Kernels read their parameters more or less in order, so the search starts where the last one ended.
PyObject* Call::argument(const char* name) {
  const size_t count = signature_.parameters.size();
  for (size_t tried = 0; tried < count; ++tried) {
    const char* candidate = signature_.parameters[last_read_].name.c_str();
    if (*candidate == *name && std::strcmp(candidate, name) == 0) return values_[last_read_];
    if (++last_read_ == count) last_read_ = 0;
  }
  throw std::logic_error(std::string("the kernel reads a parameter that it does not declare: ") + name);
}

void Call::fail(const char* format, ...) {
  char message[512];
  va_list values;
  va_start(values, format);
  std::vsnprintf(message, sizeof message, format, values);
  va_end(values);
  raise(PyExc_ValueError, "%s: %s", signature_.op, message);
}

void Call::wrong_type(const char* name, const char* expected, PyObject* got) {
  raise(PyExc_TypeError, "%s: %s must be %s, got %s", signature_.op, name, expected, Py_TYPE(got)->tp_name);
}

bool Call::is_none(const char* name) { return argument(name) == Py_None; }

// No __float__, __index__ or __bool__ is called: it could resize a tensor that has already been checked.
double Call::number(const char* name) {
  PyObject* value = argument(name);
  if (PyFloat_Check(value)) return PyFloat_AS_DOUBLE(value);
  if (!PyLong_Check(value)) wrong_type(name, "a number", value);
  const double result = PyLong_AsDouble(value);
  if (PyErr_Occurred()) fail("%s is too large for a float", name);
  return result;
}

int64_t Call::integer(const char* name) {
  PyObject* value = argument(name);
  if (!PyLong_Check(value)) wrong_type(name, "an int", value);
  const int64_t result = PyLong_AsLongLong(value);
  if (PyErr_Occurred()) fail("%s does not fit in 64 bits", name);
  return result;
}

bool Call::flag(const char* name) {
  PyObject* value = argument(name);
  if (!PyBool_Check(value)) wrong_type(name, "a bool", value);
  return value == Py_True;
}

int Call::choice(const char* name, std::initializer_list<const char*> options) {
  PyObject* value = argument(name);
  if (!PyUnicode_Check(value)) wrong_type(name, "a str", value);
  for (const auto& option : options)
    if (PyUnicode_CompareWithASCIIString(value, option) == 0) return static_cast<int>(&option - options.begin());
  std::string expected;
  for (const char* option : options) expected += (expected.empty() ? "" : ", ") + std::string(option);
  raise(PyExc_ValueError, "%s: %s must be one of %s; got %R", signature_.op, name, expected.c_str(), value);
}

}  // namespace kc
