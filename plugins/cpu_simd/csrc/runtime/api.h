// What the runtime, compiled once for the baseline CPU, offers to kernels, compiled once per instruction set.
//
// Nothing here may be defined inline: the linker keeps one copy of an inline function, and it could be the AVX-512 one.
#pragma once

#include <cstddef>
#include <cstdint>
#include <initializer_list>

struct _object;  // PyObject: kernels do not include Python.h

namespace kc {

enum DType : unsigned {
  kF32 = 1 << 0,
  kBF16 = 1 << 1,
  kF16 = 1 << 2,
  kF64 = 1 << 3,
  kI8 = 1 << 4,
  kU8 = 1 << 5,
  kI16 = 1 << 6,
  kI32 = 1 << 7,
  kI64 = 1 << 8,
  kBool = 1 << 9,
};
using DTypes = unsigned;
constexpr DTypes kFloats = kF32 | kBF16 | kF16;
constexpr DTypes kIntegers = kI8 | kU8 | kI16 | kI32 | kI64;

// A CPU tensor of any rank whose every element lies within its storage. `data` need not be aligned.
struct View {
  const char* name;  // the parameter, for messages; null for an optional tensor that was not given
  char* data;
  DType dtype;
  int itemsize;
  int rank;
  int64_t numel;
  const int64_t* shape;
  const int64_t* strides;  // in bytes
};

// The fields of a kernel_core.QuantizedWeight. Nothing has checked that they agree: read_weight does.
struct QuantizedFields {
  View codes, scales;
  int64_t outputs, inputs, bits, group_size, version;
};

bool is_contiguous(const View& view);
// The last dimension's size and stride. A 0-D tensor is a row of one.
int64_t width(const View& view);
int64_t column_stride(const View& view);
// One element of any dtype, for parameters read outside the hot loop.
double read_number(const char* element, DType dtype);

// Scratch memory, aligned to a cache line, that lasts as long as the arena. Throws std::bad_alloc.
class Arena {
 public:
  Arena();
  ~Arena();
  Arena(const Arena&) = delete;
  Arena& operator=(const Arena&) = delete;
  void* take(int64_t count, size_t itemsize);

 private:
  alignas(64) char small_[8192];
  size_t used_;
  void* blocks_;
};

struct Signature;
constexpr int kMaxParameters = 40;
constexpr int kMaxOutputs = 4;

// One call's arguments and outputs. Whatever is wrong becomes a Python exception that names the op and the argument.
// These methods need the GIL, so a parallel task may not use them.
class Call {
 public:
  Call(const Signature& signature, _object* const* args, size_t positional, _object* keywords);
  ~Call();

  View tensor(const char* name, DTypes allowed);
  View optional_tensor(const char* name, DTypes allowed);
  bool is_quantized(const char* name);
  QuantizedFields quantized(const char* name);
  bool is_none(const char* name);
  double number(const char* name);
  int64_t integer(const char* name);
  bool flag(const char* name);
  // The position of a string argument among `options`.
  int choice(const char* name, std::initializer_list<const char*> options);

  [[noreturn]] void fail(const char* format, ...) __attribute__((format(printf, 2, 3)));
  void require_rank(const View& view, int lowest, int highest = INT32_MAX);
  void require_shape(const View& view, int rank, const int64_t* shape);
  View broadcast(const View& view, int rank, const int64_t* shape);

  // A new contiguous tensor. The call returns its outputs in the order they were made: one bare, several as a tuple.
  View output(DType dtype, int rank, const int64_t* shape);
  View output_like(const View& view);
  _object* result();

  Arena scratch;

 private:
  _object* argument(const char* name);
  View input(_object* object, const char* name, DTypes allowed);
  View read(_object* object, const char* name, DTypes allowed);
  void require_storage(_object* object, const View& view);
  [[noreturn]] void wrong_type(const char* name, const char* expected, _object* got);

  const Signature& signature_;
  _object* values_[kMaxParameters];
  _object* outputs_[kMaxOutputs];
  int output_count_;
  size_t last_read_ = 0;
};

// Runs tasks [0, count) as one range per thread, each with scratch memory of its own. `work` is the whole job's cost,
// in elements of a copy: small jobs stay on the calling thread and keep the GIL. A task may itself run ranges only
// with a `work` of zero.
using RangeFunction = void (*)(const void* context, int64_t begin, int64_t end, Arena& scratch);
void run_ranges(int64_t count, double work, RangeFunction function, const void* context);
// Among how many threads run_ranges would share such a job. It needs the GIL.
int threads_for(double work);

// Whether a job that reads and writes this many bytes would push its own output out of the caches.
bool exceeds_caches(double bytes);

struct KernelDefinition {
  const char* op;
  const char* parameters;  // as in Python, with literal defaults, separated by ", "
  void (*run)(Call&);
};

}  // namespace kc
