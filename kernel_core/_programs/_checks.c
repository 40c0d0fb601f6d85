// What every call of every layer asks. watch.py and tables.py say what the answers mean, and can do without this.
// Between two calls of a layer, a model's weights pass through the caches, so the cost here is that of memory.
#define PY_SSIZE_T_CLEAN
#include <Python.h>

#include <string.h>

#include "../_calling/_dlpack.h"

// Up to 3.12, each change to a dict gives it a new version. After that, or with another, its entries are looked up.
#if PY_VERSION_HEX < 0x030D0000
#pragma GCC diagnostic ignored "-Wdeprecated-declarations"
#define VERSION_OF(dict) (((PyDictObject *)(dict))->ma_version_tag)
#else
#define VERSION_OF(dict) 0
#endif

typedef struct {
  PyObject *dict;
  uint64_t version;  // at which it last passed
  PyObject *entries;
} Table;

enum { TYPE, CELL, CODE, DEFAULTS, MRO, DICT, OTHER };
static const char *field_names[] = {"__class__", "cell_contents", "__code__", "__defaults__", "__mro__", "__dict__"};

typedef struct {
  PyObject *owner, *value;
  int kind;
} Field;

// All of its pointers are borrowed from `given`, which holds only tuples.
typedef struct {
  PyObject_HEAD
  PyObject *given, *fields, *absent;
  Py_ssize_t table_count, field_count;
  Table *tables;
  Field *places;
  PyObject *nearby;  // bytes: addresses that the call will soon read. Nothing here reads them, so they may be stale
} Checker;

// `entries` is (length or None, key, value, key, value, ...). These functions give -1 on an error.
static int table_holds(Table *table, PyObject *absent) {
  const uint64_t version = VERSION_OF(table->dict);
  if (version && version == table->version) return 1;
  PyObject *length = PyTuple_GET_ITEM(table->entries, 0);
  if (length != Py_None && PyLong_AsSsize_t(length) != PyDict_GET_SIZE(table->dict)) return 0;
  for (Py_ssize_t i = 1; i + 1 < PyTuple_GET_SIZE(table->entries); i += 2) {
    PyObject *value = PyDict_GetItemWithError(table->dict, PyTuple_GET_ITEM(table->entries, i));
    if (!value && PyErr_Occurred()) return -1;
    if ((value ? value : absent) != PyTuple_GET_ITEM(table->entries, i + 1)) return 0;
  }
  table->version = version;
  return 1;
}

static int field_holds(const Field *field, PyObject *triple) {
  PyObject *owner = field->owner, *value;
  switch (field->kind) {
    case TYPE: return (PyObject *)Py_TYPE(owner) == field->value;
    case CELL: return PyCell_GET(owner) == field->value;
    case CODE: return PyFunction_GET_CODE(owner) == field->value;
    case DEFAULTS: return (PyFunction_GET_DEFAULTS(owner) ? PyFunction_GET_DEFAULTS(owner) : Py_None) == field->value;
    case MRO: return ((PyTypeObject *)owner)->tp_mro == field->value;
    case DICT: value = PyObject_GenericGetDict(owner, NULL); break;
    default: value = PyObject_GenericGetAttr(owner, PyTuple_GET_ITEM(triple, 1));
  }
  if (!value && !PyErr_ExceptionMatches(PyExc_AttributeError)) return -1;
  if (!value) PyErr_Clear();
  Py_XDECREF(value);
  return value == field->value;
}

static PyObject *check(Checker *self, PyObject *args, PyObject *kwargs) {
  int holds = self->given != NULL;
  for (Py_ssize_t i = 0; holds && i < self->table_count; ++i) __builtin_prefetch((char *)self->tables[i].dict + 24);
  for (Py_ssize_t i = 0; holds && i < self->field_count; ++i) __builtin_prefetch(self->places[i].owner);
  for (Py_ssize_t i = 0; self->nearby && i < PyBytes_GET_SIZE(self->nearby) / (Py_ssize_t)sizeof(void *); ++i)
    __builtin_prefetch(((void **)PyBytes_AS_STRING(self->nearby))[i], 0, 2);
  for (Py_ssize_t i = 0; holds == 1 && i < self->table_count; ++i) holds = table_holds(self->tables + i, self->absent);
  for (Py_ssize_t i = 0; holds == 1 && i < self->field_count; ++i) {
    const Field *field = self->places + i;
    holds = field_holds(field, field->kind == OTHER ? PyTuple_GET_ITEM(self->fields, i) : NULL);
  }
  return holds < 0 ? NULL : PyBool_FromLong(holds);
}

static int kind_of(PyObject *owner, PyObject *name) {
  const int is_function = PyFunction_Check(owner);
  const int suits[] = {1, PyCell_Check(owner), is_function, is_function, PyType_Check(owner), 1};
  for (int kind = 0; kind < OTHER; ++kind)
    if (suits[kind] && PyUnicode_CompareWithASCIIString(name, field_names[kind]) == 0) return kind;
  return OTHER;
}

// Checker(((dict, entries), ...), ((owner, name, value), ...), absent)
static PyObject *new_checker(PyTypeObject *type, PyObject *args, PyObject *kwargs) {
  PyObject *tables, *fields, *absent, *name;
  if (!PyArg_ParseTuple(args, "O!O!O", &PyTuple_Type, &tables, &PyTuple_Type, &fields, &absent)) return NULL;
  Checker *self = (Checker *)type->tp_alloc(type, 0);
  if (!self) return NULL;
  self->given = Py_NewRef(args), self->fields = fields, self->absent = absent;
  self->table_count = PyTuple_GET_SIZE(tables), self->field_count = PyTuple_GET_SIZE(fields);
  self->tables = PyMem_Calloc(self->table_count + 1, sizeof(Table));
  self->places = PyMem_Calloc(self->field_count + 1, sizeof(Field));
  int parsed = (self->tables && self->places) || PyErr_NoMemory();
  for (Py_ssize_t i = 0; parsed && i < self->table_count; ++i) {
    Table *table = self->tables + i;
    parsed = PyArg_ParseTuple(PyTuple_GET_ITEM(tables, i), "O!O!", &PyDict_Type, &table->dict, &PyTuple_Type,
                              &table->entries);
    if (parsed && !PyTuple_GET_SIZE(table->entries)) parsed = PyErr_BadArgument();
  }
  for (Py_ssize_t i = 0; parsed && i < self->field_count; ++i) {
    Field *field = self->places + i;
    parsed = PyArg_ParseTuple(PyTuple_GET_ITEM(fields, i), "OUO", &field->owner, &name, &field->value);
    if (parsed) field->kind = kind_of(field->owner, name);
  }
  if (!parsed) Py_CLEAR(self);
  return (PyObject *)self;
}

static int traverse(Checker *self, visitproc visit, void *arg) {
  Py_VISIT(self->given);
  return 0;
}

static int clear(Checker *self) {
  Py_CLEAR(self->given);
  return 0;
}

static void release(Checker *self) {
  PyObject_GC_UnTrack(self);
  clear(self);
  Py_XDECREF(self->nearby);
  PyMem_Free(self->tables), PyMem_Free(self->places);
  Py_TYPE(self)->tp_free(self);
}

// Takes a list of objects and of addresses, and keeps none of the objects.
static PyObject *prefetch(Checker *self, PyObject *items) {
  enum { MOST_LINES = 8 };  // of one item
  if (!PyList_Check(items)) return PyErr_Format(PyExc_TypeError, "prefetch() takes a list");
  uintptr_t *lines = PyMem_Calloc(MOST_LINES * PyList_GET_SIZE(items) + 1, sizeof *lines), *end = lines;
  if (!lines) return PyErr_NoMemory();
  for (Py_ssize_t i = 0; i < PyList_GET_SIZE(items); ++i) {
    PyObject *item = PyList_GET_ITEM(items, i);
    const uintptr_t start = PyLong_CheckExact(item) ? PyLong_AsUnsignedLongLongMask(item) : (uintptr_t)item;
    *end++ = start;
    if (PyLong_CheckExact(item)) continue;
    if (PyObject_IS_GC(item)) *end++ = start - 24;  // where an instance's dict is found
    if (start / 64 != (start + 40) / 64) *end++ = start + 40;
    const PyDictObject *dict = PyDict_Check(item) ? (PyDictObject *)item : NULL;
    for (Py_ssize_t at = 0; dict && at < 64 * 4 && at < 64 + 24 * dict->ma_used; at += 64)
      *end++ = (dict->ma_values ? (uintptr_t)dict->ma_values + at / 3 : (uintptr_t)dict->ma_keys + at);
  }
  Py_XSETREF(self->nearby, PyBytes_FromStringAndSize((char *)lines, (end - lines) * sizeof *lines));
  PyMem_Free(lines);
  return self->nearby ? Py_NewRef(Py_None) : NULL;
}

static PyMethodDef checker_methods[] = {{"prefetch", (PyCFunction)prefetch, METH_O, NULL}, {NULL, NULL, 0, NULL}};

static PyTypeObject checker_type = {
    PyVarObject_HEAD_INIT(NULL, 0)
    .tp_name = "kernel_core._programs._checks.Checker",
    .tp_basicsize = sizeof(Checker),
    .tp_flags = Py_TPFLAGS_DEFAULT | Py_TPFLAGS_HAVE_GC,
    .tp_methods = checker_methods,
    .tp_new = new_checker,
    .tp_call = (ternaryfunc)check,
    .tp_traverse = (traverseproc)traverse,
    .tp_clear = (inquiry)clear,
    .tp_dealloc = (destructor)release,
};

static PyObject *tensor_type;

// (tensor, interleaved): whether each pair has equal bits. None unless it is a contiguous tensor in the CPU's memory.
static PyObject *has_equal_pairs(PyObject *module, PyObject *const *args, Py_ssize_t given) {
  if (given != 2) return PyErr_Format(PyExc_TypeError, "has_equal_pairs() takes a tensor and a flag");
  PyObject *object = args[0];
  DLTensor tensor;
  if ((PyObject *)Py_TYPE(object) != tensor_type || read_tensor(object, &tensor) != 0) PyErr_Clear();
  else if (tensor.device_type == DL_CPU && tensor.data && tensor.rank && tensor.strides && tensor.bits % 8 == 0) {
    int64_t count = 1;
    for (int d = tensor.rank - 1; d >= 0; count *= tensor.shape[d--])
      if (tensor.shape[d] != 1 && tensor.strides[d] != count) Py_RETURN_NONE;
    const int64_t half = (args[1] == Py_True ? 1 : tensor.shape[tensor.rank - 1] / 2) * (tensor.bits / 8);
    const char *row = (char *)tensor.data + tensor.byte_offset, *end = row + count * (tensor.bits / 8);
    if (tensor.shape[tensor.rank - 1] % 2) Py_RETURN_FALSE;
    while (row < end && memcmp(row, row + half, half) == 0) row += 2 * half;
    return PyBool_FromLong(row >= end);
  }
  Py_RETURN_NONE;
}

static PyMethodDef functions[] = {
    {"has_equal_pairs", (PyCFunction)(void (*)(void))has_equal_pairs, METH_FASTCALL, NULL},
    {NULL, NULL, 0, NULL},
};
static PyModuleDef definition = {PyModuleDef_HEAD_INIT, "_checks", NULL, -1, functions};

PyMODINIT_FUNC PyInit__checks(void) {
  PyObject *torch = PyImport_ImportModule("torch");
  tensor_type = torch ? PyObject_GetAttrString(torch, "Tensor") : NULL;
  Py_XDECREF(torch);
  PyObject *module = tensor_type && find_reader(tensor_type) ? PyModule_Create(&definition) : NULL;
  if (module && PyModule_AddType(module, &checker_type) < 0) Py_CLEAR(module);
  return module;
}
