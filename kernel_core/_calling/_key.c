// The cache key of an ordinary call, as bytes. signature.py defines what a key must hold, and gets every other call.
// A call that hits the cache also runs from here, since each step in Python would cost a tenth of it.
#define PY_SSIZE_T_CLEAN
#include <Python.h>

#include <stdint.h>
#include <string.h>
#ifdef HAVE_DLFCN_H
#include <dlfcn.h>
#endif

#include "_dlpack.h"

enum { MAX_ALIGNMENT = 64, MAX_WORDS = 320 };

// Each value starts with its kind, and its kind gives its length, so no two calls spell one key.
enum { NONE, BOOL, INT, FLOAT, STRING, TENSOR, QUANTIZED, SEQUENCE };

// A key is the number of `words`, the words, and then the tensors' shapes and strides, which `without_sizes` cuts off.
typedef struct {
  int64_t words[MAX_WORDS], sizes[MAX_WORDS];
  int size, size_count;
  int has_array;
} Key;

static PyObject *settings;  // keeps the objects below alive
static PyObject *tensor_type, *parameter_type, *quantized_type, *array_type, *frozen_type, *owners, *scope_variable;
static PyObject *unusual, *function_modes, *forward_ad, *dual_level, *in_python;
static PyObject *graph_task, *top_hooks, *forward_gradients_on, *inference_mode, *steered;
static PyObject *requires_grad, *scope_key, *frozen_values;
static PyObject *quantized_fields[5];
// See native_access in _torch.py. A tensor's handle is the address of a pointer to its TensorImpl.
static unsigned long long implementation_offset, key_set_offset, lazy_keys, inference_keys;
static int32_t (*storage_offset)(void **, int64_t *), (*storage_size)(void **, int64_t *);
static void *torch_library;
static int32_t (*dtype_of)(void **, int32_t *);
static _Bool (*grad_enabled)(void), (*is_trainable)(void *);

// A C++ name of torch's, for speed alone: where it is missing, Python is asked.
static void *optional_symbol(const char *name) {
#ifdef HAVE_DLFCN_H
  return dlsym(torch_library, name);
#else
  return NULL;
#endif
}

// The functions that return int give 1 on success, and 0 for a call that is not ordinary, perhaps with an error set.
static int put(Key *key, int64_t word) {
  if (key->size == MAX_WORDS) return 0;
  key->words[key->size++] = word;
  return 1;
}

// Consumes a call's result: its integer value, or -1.
static int64_t number(PyObject *result) {
  if (!result) return -1;
  const int64_t value = result == Py_False ? 0 : result == Py_True ? 1 : PyLong_AsLongLong(result);
  Py_DECREF(result);
  return value;
}

// Calls a function of torch's that takes no argument, past the interpreter's checks where it is a plain builtin.
static int64_t ask(PyObject *question) {
  const int plain = PyCFunction_CheckExact(question) && PyCFunction_GET_FLAGS(question) == METH_NOARGS;
  return number(plain ? PyCFunction_GET_FUNCTION(question)(PyCFunction_GET_SELF(question), NULL)
                      : PyObject_CallNoArgs(question));
}

static int fits_storage(void *implementation, double span, int itemsize) {
  int64_t offset, size;
  if (storage_offset(&implementation, &offset) != 0 || storage_size(&implementation, &size) != 0) return 0;
  return ((double)offset + span) * itemsize <= (double)size;  // doubles are exact to 2^53 bytes, and cannot overflow
}

// Whether the tensor belongs to a frozen weight; -1 on an error.
static int is_owned(PyObject *tensor) {
  PyObject *id = PyLong_FromVoidPtr(tensor);
  const int owned = id ? PyDict_Contains(owners, id) : -1;
  Py_XDECREF(id);
  return owned;
}

// The sizes of a quantized weight's tensors are `fixed`: they count among the words.
static int put_tensor(Key *key, PyObject *object, int fixed) {
  DLTensor tensor;
  // Torch refuses sparse, nested and wrapped tensors here. Zero and functional tensors have no pointer.
  if (read_tensor(object, &tensor) != 0 || !tensor.data || (tensor.rank && !tensor.strides)) return 0;
  if (tensor.device_type != DL_CPU && tensor.device_type != DL_CUDA && tensor.device_type != DL_ROCM) return 0;
  if (tensor.type_code == DL_COMPLEX || tensor.lanes != 1 || tensor.bits % 8) return 0;  // may be lazily conjugated
  if (key->size + 2 + 2 * tensor.rank > MAX_WORDS || key->size_count + 2 * tensor.rank > MAX_WORDS) return 0;

  int64_t *words = key->words + key->size, *sizes = fixed ? words + 2 : key->sizes + key->size_count;
  key->size += 2;
  *(fixed ? &key->size : &key->size_count) += 2 * tensor.rank;
  double span = 1;
  for (int d = 0; d < tensor.rank; ++d) {
    if (tensor.shape[d] == 0) return 0;
    sizes[2 * d] = tensor.shape[d];
    sizes[2 * d + 1] = tensor.strides[d];
    span += (double)(tensor.shape[d] - 1) * (double)tensor.strides[d];
  }
  const int64_t pointer = (int64_t)((uintptr_t)tensor.data + tensor.byte_offset) | MAX_ALIGNMENT;
  void *implementation = *(void **)((char *)object + implementation_offset);
  const int64_t trainable =
      is_trainable ? is_trainable(implementation) : number(PyObject_GetAttr(object, requires_grad));
  if (trainable < 0) return 0;
  int32_t dtype;  // torch's own: DLPack reports int1 to int7 as int8, and uint1 to uint7 as uint8
  if (dtype_of(&implementation, &dtype) != 0) return 0;
  const int64_t frozen = PyDict_GET_SIZE(owners) ? is_owned(object) : 0;
  if (frozen < 0) return 0;
  words[0] = TENSOR | dtype << 8 | (pointer & -pointer) << 24 | trainable << 32 | frozen << 33 |
             (int64_t)tensor.rank << 40;
  words[1] = tensor.device_type | (int64_t)tensor.device_index << 32;
  const uint64_t dispatch_keys = *(uint64_t *)((char *)implementation + key_set_offset);
  return !(dispatch_keys & lazy_keys) && fits_storage(implementation, span, tensor.bits / 8);
}

static int put_string(Key *key, PyObject *string) {
  Py_ssize_t length;
  const char *text = PyUnicode_AsUTF8AndSize(string, &length);
  if (!text || length / 8 + 2 > MAX_WORDS - key->size) return 0;
  key->words[key->size++] = STRING | length << 8;
  key->words[key->size + length / 8] = 0;
  memcpy(key->words + key->size, text, length);
  key->size += (int)(length / 8 + 1);
  return 1;
}

static int put_value(Key *key, PyObject *value, int fixed) {
  PyObject *type = (PyObject *)Py_TYPE(value);
  if (type == tensor_type || type == parameter_type) return put_tensor(key, value, fixed);
  if (value == Py_None) return put(key, NONE);
  if (PyBool_Check(value)) return put(key, BOOL | (value == Py_True) << 8);
  if (PyUnicode_CheckExact(value)) return put_string(key, value);
  if (PyFloat_CheckExact(value)) {
    const double real = PyFloat_AS_DOUBLE(value);
    int64_t bits;
    memcpy(&bits, &real, sizeof bits);
    return put(key, FLOAT) && put(key, bits);
  }
  if (PyLong_CheckExact(value)) {
    int overflow;
    const int64_t integer = PyLong_AsLongLongAndOverflow(value, &overflow);
    return !overflow && put(key, INT) && put(key, integer);
  }
  if (type == frozen_type) {
    PyObject *values = PyObject_GetAttr(value, frozen_values);
    const int ordinary = values && put_value(key, values, fixed);
    Py_XDECREF(values);
    return ordinary;
  }
  if (type == quantized_type) {
    int ordinary = put(key, QUANTIZED);
    for (int field = 0; ordinary && field < 5; ++field) {
      PyObject *item = PyObject_GetAttr(value, quantized_fields[field]);
      ordinary = item && put_value(key, item, 1);
      Py_XDECREF(item);
    }
    return ordinary;
  }
  if (PyTuple_CheckExact(value) || PyList_CheckExact(value)) {
    PyObject *items = PySequence_Tuple(value);  // reading a tensor may let another thread change a list
    int ordinary = items && put(key, SEQUENCE | PyList_Check(value) << 8 | PyTuple_GET_SIZE(items) << 16);
    for (Py_ssize_t i = 0; ordinary && i < PyTuple_GET_SIZE(items); ++i)
      ordinary = put_value(key, PyTuple_GET_ITEM(items, i), fixed);
    Py_XDECREF(items);
    return ordinary;
  }
  key->has_array = type == array_type;
  return 0;
}

// As the function of this name in _torch.py; -1 if that raises. Until the program steers its calls, every pass has the
// same scope, and only a Function's forward needs to be seen.
static int64_t within_autograd(void) {
  if (PySet_GET_SIZE(steered)) {
    if (ask(graph_task) != -1) return 1;
    PyObject *hooks = PyErr_Occurred() ? NULL : PyObject_CallOneArg(top_hooks, Py_True);
    if (!hooks) return -1;
    const int hooked = hooks != Py_None;
    Py_DECREF(hooks);
    if (hooked) return 1;
  }
  int64_t ordinary = ask(forward_gradients_on);
  if (ordinary == 0) ordinary = ask(inference_mode);
  return ordinary < 0 ? -1 : !ordinary;
}

// Each of the `unusual` states shows in the thread's dispatch keys, so plain keys that once passed need no questions.
static int is_usual(void) {
  static _Thread_local const uint64_t *thread_keys;  // included, then excluded: where they differ from the default
  static uint64_t passed[2] = {UINT64_MAX, UINT64_MAX};
  static _Thread_local int looked;
  if (!looked) looked = 1, thread_keys = optional_symbol("_ZN3c104impl26raw_local_dispatch_key_setE");
  const uint64_t *keys = thread_keys;
  if (keys && memcmp(keys, passed, sizeof passed) == 0) return 1;
  for (Py_ssize_t i = 0; i < PyTuple_GET_SIZE(unusual); ++i)
    if (ask(PyTuple_GET_ITEM(unusual, i)) != 0) return 0;
  if (keys && !(keys[0] & ~inference_keys)) memcpy(passed, keys, sizeof passed);
  return 1;
}

static int put_state(Key *key, PyObject *op) {
  if (!is_usual() || ask(function_modes) != 0) return 0;
  PyObject *level = PyDict_GetItemWithError(forward_ad, dual_level), *scope;
  if (!level || PyLong_AsLong(level) >= 0 || PyErr_Occurred()) return 0;
  if (PyContextVar_Get(scope_variable, Py_None, &scope) < 0) return 0;
  if (scope != Py_None) Py_SETREF(scope, PyObject_GetAttr(scope, scope_key));
  if (!scope) return 0;
  // Addresses stand for the op and the scope's key: a cached plan keeps both alive, so neither can be reused.
  put(key, (intptr_t)op);
  put(key, (intptr_t)scope);
  Py_DECREF(scope);
  const int64_t within = within_autograd();
  return within >= 0 && put(key, grad_enabled() | within << 1);
}

static int put_call(Key *key, PyObject *op, PyObject *args, PyObject *kwargs) {
  if (!put_state(key, op)) return 0;
  key->words[key->size - 1] |= PyTuple_GET_SIZE(args) << 8;
  for (Py_ssize_t i = 0; i < PyTuple_GET_SIZE(args); ++i)
    if (!put_value(key, PyTuple_GET_ITEM(args, i), 0)) return 0;
  PyObject *name, *value;
  for (Py_ssize_t position = 0; PyDict_Next(kwargs, &position, &name, &value);)
    if (!put_string(key, name) || !put_value(key, value, 0)) return 0;
  return 1;
}

static PyObject *as_bytes(Key *key) {
  const Py_ssize_t head = key->size * sizeof(int64_t), tail = key->size_count * sizeof(int64_t);
  PyObject *bytes = PyBytes_FromStringAndSize(NULL, head + tail);
  if (!bytes) return NULL;
  key->words[0] = key->size;
  memcpy(PyBytes_AS_STRING(bytes), key->words, head);
  memcpy(PyBytes_AS_STRING(bytes) + head, key->sizes, tail);
  return bytes;
}

static PyObject *without_sizes(PyObject *module, PyObject *key) {
  int64_t count;
  if (!PyBytes_CheckExact(key) || PyBytes_GET_SIZE(key) < (Py_ssize_t)sizeof count) Py_RETURN_NONE;
  memcpy(&count, PyBytes_AS_STRING(key), sizeof count);
  if (count < 0 || count > PyBytes_GET_SIZE(key) / (Py_ssize_t)sizeof count) Py_RETURN_NONE;
  return PyBytes_FromStringAndSize(PyBytes_AS_STRING(key), count * sizeof count);
}

static PyObject *signature(PyObject *module, PyObject *const *args, Py_ssize_t count) {
  if (!settings || count != 3 || !PyTuple_Check(args[1]) || !PyDict_Check(args[2]))
    return PyErr_Format(PyExc_TypeError, "signature() takes an op, a tuple and a dict, after configure()");
  Key key;
  key.size = 1;
  key.size_count = key.has_array = 0;
  if (put_call(&key, args[0], args[1], args[2])) return as_bytes(&key);
  if (PyErr_Occurred()) {
    if (!PyErr_ExceptionMatches(PyExc_Exception)) return NULL;
    PyErr_Clear();  // Python's checks will say what is wrong, in the op's words
  }
  if (key.has_array) Py_RETURN_NONE;
  return PyObject_Vectorcall(in_python, args, 3, NULL);
}

static PyObject *latest_plans, *traces, *everywhere, *profiler, *profiling, *server, *on_miss, *on_error, *run_name;

// Whether a context variable holds something other than None or an empty tuple; -1 on an error.
static int is_set(PyObject *variable) {
  PyObject *value;
  if (PyContextVar_Get(variable, NULL, &value) < 0) return -1;
  const int set = PyObject_IsTrue(value);
  Py_DECREF(value);
  return set;
}

// Runs the cached plan of a call that nothing watches. All else is left to dispatch.py, which says what this does.
static PyObject *dispatch(PyObject *module, PyObject *const *args, Py_ssize_t count) {
  if (!latest_plans) return PyErr_Format(PyExc_TypeError, "dispatch() comes after connect()");
  const int served = count == 3 ? is_set(server) : 0;  // such a call needs no key, and a meta tensor's is slow to refuse
  if (served) return served < 0 ? NULL : PyObject_CallFunctionObjArgs(on_miss, args[0], args[1], args[2], Py_None, NULL);
  PyObject *key = signature(module, args, count), *result = NULL;
  PyObject *plans = Py_NewRef(PyList_GET_ITEM(latest_plans, 0));
  const int traced = key ? is_set(traces) : -1;
  if (traced >= 0) {
    const int watched = traced || PyList_GET_SIZE(everywhere) || PyDict_GetItem(profiler, profiling) == Py_True;
    PyObject *plan = watched ? NULL : Py_XNewRef(PyDict_GetItemWithError(plans, key));
    PyObject *run = plan ? PyObject_GetAttr(plan, run_name) : NULL;
    if (run) result = PyObject_Call(run, args[1], PyDict_GET_SIZE(args[2]) ? args[2] : NULL);
    if (run && !result && PyErr_ExceptionMatches(PyExc_Exception)) {
      PyObject *type, *error, *traceback;
      PyErr_Fetch(&type, &error, &traceback);
      PyErr_NormalizeException(&type, &error, &traceback);
      if (traceback) PyException_SetTraceback(error, traceback);
      PyObject *again = PyObject_CallFunctionObjArgs(on_error, plan, error, NULL);
      if (again == Py_False) PyErr_Restore(Py_NewRef(type), Py_NewRef(error), Py_XNewRef(traceback));
      Py_XDECREF(again), Py_DECREF(type), Py_DECREF(error), Py_XDECREF(traceback);
      if (!PyErr_Occurred() && PyDict_DelItem(plans, key) < 0) PyErr_Clear();
    }
    if (!result && !PyErr_Occurred())
      result = PyObject_CallFunctionObjArgs(on_miss, args[0], args[1], args[2], key, NULL);
    Py_XDECREF(run), Py_XDECREF(plan);
  }
  Py_XDECREF(plans), Py_XDECREF(key);
  return result;
}

static PyObject *connect_to(PyObject *module, PyObject *args) {
  if (!(run_name = PyUnicode_InternFromString("run")) ||
      !PyArg_ParseTuple(args, "O!O!O!(O!U)O!OO", &PyList_Type, &latest_plans, &PyContextVar_Type, &traces, &PyList_Type,
                        &everywhere, &PyDict_Type, &profiler, &profiling, &PyContextVar_Type, &server, &on_miss,
                        &on_error))
    return latest_plans = NULL;
  Py_INCREF(args);  // for good
  return PyObject_GetAttrString(module, "dispatch");
}

static PyObject *configure(PyObject *module, PyObject *args) {
  Py_CLEAR(settings);
  unsigned long long library, functions[4];
  if (!PyArg_ParseTuple(args, "(OOOOOO!)(KKKKKKKKK)O!O!O(OOOO)O!O!UO", &tensor_type, &parameter_type, &quantized_type,
                        &array_type, &frozen_type, &PyDict_Type, &owners,
                        &implementation_offset, &key_set_offset, &lazy_keys, &inference_keys, &library,
                        functions, functions + 1, functions + 2, functions + 3, &PyContextVar_Type, &scope_variable,
                        &PyTuple_Type, &unusual, &function_modes, &graph_task, &top_hooks, &forward_gradients_on,
                        &inference_mode, &PySet_Type, &steered, &PyDict_Type, &forward_ad, &dual_level, &in_python))
    return NULL;
  torch_library = (void *)(uintptr_t)library;
  is_trainable = (_Bool(*)(void *))optional_symbol("_ZNK3c1010TensorImpl13requires_gradEv");
  storage_offset = (int32_t(*)(void **, int64_t *))(uintptr_t)functions[0];
  storage_size = (int32_t(*)(void **, int64_t *))(uintptr_t)functions[1];
  dtype_of = (int32_t(*)(void **, int32_t *))(uintptr_t)functions[2];
  grad_enabled = (_Bool(*)(void))(uintptr_t)functions[3];
  if (!find_reader(tensor_type)) return NULL;
  const char *fields[] = {"shape", "bits", "group_size", "codes", "scales"};
  for (int field = 0; field < 5; ++field)
    if (!(quantized_fields[field] = PyUnicode_InternFromString(fields[field]))) return NULL;
  if (!(requires_grad = PyUnicode_InternFromString("requires_grad"))) return NULL;
  if (!(scope_key = PyUnicode_InternFromString("key"))) return NULL;
  if (!(frozen_values = PyUnicode_InternFromString("_values"))) return NULL;
  settings = Py_NewRef(args);
  Py_RETURN_NONE;
}

static PyMethodDef methods[] = {
    {"configure", configure, METH_VARARGS, NULL},
    {"signature", (PyCFunction)(void (*)(void))signature, METH_FASTCALL, NULL},
    {"connect", connect_to, METH_VARARGS, NULL},
    {"dispatch", (PyCFunction)(void (*)(void))dispatch, METH_FASTCALL, NULL},
    {"without_sizes", without_sizes, METH_O, NULL},
    {NULL, NULL, 0, NULL},
};
static PyModuleDef definition = {PyModuleDef_HEAD_INIT, "_key", NULL, -1, methods};

PyMODINIT_FUNC PyInit__key(void) { return PyModule_Create(&definition); }
