// The Python module: one builtin function for each kernel and instruction set that the build compiled.
#include "runtime/python.h"

#include <exception>

namespace kc {

#define KC_VARIANT(symbol, target) extern const KernelDefinition symbol;
#include "variants.inc"
#undef KC_VARIANT

namespace {

struct Variant {
  const KernelDefinition& definition;
  Target target;
  Signature signature;
  std::string doc;
  PyMethodDef method;
};

// Catches only std::exception: the forced unwinding that ends a daemon thread at exit must pass through.
template <class Body>
PyObject* translate_exceptions(Body body) {
  try {
    return body();
  } catch (const PythonError&) {
  } catch (const std::bad_alloc&) {
    PyErr_SetString(PyExc_MemoryError, "cpu_simd could not allocate its scratch memory");
  } catch (const std::exception& error) {
    PyErr_SetString(PyExc_RuntimeError, error.what());
  }
  return nullptr;
}

PyObject* invoke(PyObject* capsule, PyObject* const* args, Py_ssize_t positional, PyObject* keywords) {
  const auto& variant = *static_cast<const Variant*>(PyCapsule_GetPointer(capsule, nullptr));
  return translate_exceptions([&] {
    if (!variant.target.runnable)
      raise(PyExc_RuntimeError, "%s: this CPU cannot run the %s variant, which needs %s", variant.definition.op,
            variant.target.variant, variant.target.features);
    Call call(variant.signature, args, positional, keywords);
    variant.definition.run(call);
    return call.result();
  });
}

void add_variant(PyObject* list, const KernelDefinition& definition, const char* target) {
  // Never freed: a builtin function points at its PyMethodDef for as long as the process runs.
  auto* variant = new Variant{definition, find_target(target), parse_signature(definition), {}, {}};
  variant->doc = std::string(definition.op) + "(" + definition.parameters + ")\n--\n\nCompiled for " + target + ".";
  variant->method = {definition.op, reinterpret_cast<PyCFunction>(reinterpret_cast<void (*)()>(invoke)),
                     METH_FASTCALL | METH_KEYWORDS, variant->doc.c_str()};
  const Owned capsule(checked(PyCapsule_New(variant, nullptr, nullptr)));
  const Owned function(checked(PyCFunction_New(&variant->method, capsule.get())));
  const Owned row(checked(
      Py_BuildValue("(sssO)", definition.op, variant->target.variant, variant->target.features, function.get())));
  if (PyList_Append(list, row.get()) != 0) throw PythonError{};
}

PyModuleDef module_definition = {
    PyModuleDef_HEAD_INIT, "_native", "The compiled kernels.", -1, nullptr, nullptr, nullptr, nullptr, nullptr,
};

PyObject* create_module() {
  import_torch();
  import_quantized_weight();
  watch_for_forks();
  Owned module(checked(PyModule_Create(&module_definition)));
  const Owned variants(checked(PyList_New(0)));
#define KC_VARIANT(symbol, target) add_variant(variants.get(), symbol, target);
#include "variants.inc"
#undef KC_VARIANT
  if (PyModule_AddObjectRef(module.get(), "variants", variants.get()) != 0) throw PythonError{};
  return module.release();
}

}  // namespace
}  // namespace kc

PyMODINIT_FUNC PyInit__native() { return kc::translate_exceptions(kc::create_module); }
