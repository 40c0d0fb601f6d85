// runtime/api.h without Python, for a CPU that only an emulator has: replays the calls that remote.py sends.
//
// It first prints a line for each variant, and an empty line. Then, for each call:
//   in:  VARIANT STORAGES VALUES; each storage as MISALIGNMENT BYTES and its bytes; each value as NAME KIND ...
//   out: "error MESSAGE", or "ok OUTPUTS"; each output as DTYPE SIZES... and its bytes; each storage's bytes
// A member of a record is a value of its own, such as "weight.codes". Memory ends at a page that cannot be touched.
#include <sys/mman.h>
#include <unistd.h>

#include <algorithm>
#include <cstdarg>
#include <cstring>
#include <deque>
#include <iostream>
#include <map>
#include <stdexcept>
#include <vector>

#include "runtime/api.h"
#include "runtime/targets.h"

namespace kc {

#define KC_VARIANT(symbol, target) extern const KernelDefinition symbol;
#include "variants.inc"
#undef KC_VARIANT

struct Signature {};

namespace {

constexpr int kThreads = 3;

class Block {
 public:
  Block(size_t size, size_t misalignment) : size(size) {
    const size_t page = sysconf(_SC_PAGESIZE), inner = (size + 64 + page - 1) / page * page;
    length_ = inner + 2 * page;
    start_ = static_cast<char*>(mmap(nullptr, length_, PROT_NONE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0));
    if (start_ == MAP_FAILED || mprotect(start_ + page, inner, PROT_READ | PROT_WRITE)) throw std::bad_alloc();
    std::memset(start_ + page, 0xff, inner);
    data = start_ + page + inner - size - (-size - misalignment) % 64;
  }
  Block(const Block&) = delete;
  ~Block() { munmap(start_, length_); }

  char* data;
  const size_t size;

 private:
  char* start_;
  size_t length_;
};

struct Value {
  std::string name, kind, text;
  View view;
  std::vector<int64_t> shape, strides;
};

struct Request {
  std::deque<Block> storages, blocks;
  std::map<std::string, Value> values;
  std::deque<Value> outputs;
} request;

template <class T>
T next() {
  T value;
  if (!(std::cin >> value)) std::exit(0);
  return value;
}

View view_of(Value& value, char* data, DType dtype) {
  const int itemsize = dtype & (kF64 | kI64) ? 8 : dtype & (kF32 | kI32) ? 4 : dtype & (kBF16 | kF16 | kI16) ? 2 : 1;
  const int rank = value.shape.size();
  int64_t numel = 1;
  for (int64_t size : value.shape) numel *= size;
  for (int d = 0; d < rank; ++d) value.strides[d] *= numel && value.shape[d] != 1 ? itemsize : 0;
  return {value.name.c_str(), data, dtype, itemsize, rank, numel, value.shape.data(), value.strides.data()};
}

void receive() {
  request = {};
  const int storages = next<int>(), values = next<int>();
  for (int i = 0; i < storages; ++i) {
    const size_t misalignment = next<size_t>(), size = next<size_t>();
    std::cin.ignore().read(request.storages.emplace_back(size, misalignment).data, size);
  }
  for (int i = 0; i < values; ++i) {
    const auto name = next<std::string>();
    Value& value = request.values[name] = {name, next<std::string>(), next<std::string>(), {}, {}, {}};
    if (value.kind != "Tensor") continue;
    char* storage = request.storages[std::stoi(value.text)].data;
    const int64_t offset = next<int64_t>();
    const auto dtype = static_cast<DType>(next<unsigned>());
    for (int rank = next<int>(); rank; --rank) {
      value.shape.push_back(next<int64_t>());
      value.strides.push_back(next<int64_t>());
    }
    value.view = view_of(value, storage + offset, dtype);
  }
}

void reply() {
  std::cout << "ok " << request.outputs.size() << '\n';
  for (const Value& output : request.outputs) {
    std::cout << output.view.dtype;
    for (int64_t size : output.shape) std::cout << ' ' << size;
    (std::cout << '\n').write(output.view.data, output.view.numel * output.view.itemsize);
  }
  for (const Block& storage : request.storages) std::cout.write(storage.data, storage.size);
}

const Value& value_of(const std::string& name, const char* kind = nullptr) {
  const auto found = request.values.find(name);
  if (found == request.values.end()) throw std::runtime_error("the call has no " + name);
  if (kind && found->second.kind != kind) throw std::runtime_error(name + " must be of type " + kind);
  return found->second;
}

}  // namespace

Call::Call(const Signature& signature, _object* const*, size_t, _object*) : signature_(signature) {}
Call::~Call() {}

void Call::fail(const char* format, ...) {
  char message[512];
  va_list values;
  va_start(values, format);
  std::vsnprintf(message, sizeof message, format, values);
  va_end(values);
  throw std::runtime_error(message);
}

View Call::tensor(const char* name, DTypes allowed) {
  const View view = value_of(name, "Tensor").view;
  if (!(view.dtype & allowed)) fail("%s has a dtype that the kernel does not take", name);
  return view;
}

View Call::optional_tensor(const char* name, DTypes allowed) { return is_none(name) ? View{} : tensor(name, allowed); }
bool Call::is_quantized(const char* name) { return request.values.count(std::string(name) + ".codes"); }

QuantizedFields Call::quantized(const char* name) {
  const auto member = [&](const char* field) { return value_of(std::string(name) + "." + field).name.c_str(); };
  return {tensor(member("codes"), kU8), tensor(member("scales"), kBF16), integer(member("shape.0")),
          integer(member("shape.1")),   integer(member("bits")),         integer(member("group_size")),
          integer(member("version"))};
}

bool Call::is_none(const char* name) { return value_of(name).kind == "NoneType"; }
double Call::number(const char* name) { return std::strtod(value_of(name).text.c_str(), nullptr); }
int64_t Call::integer(const char* name) { return std::stoll(value_of(name, "int").text); }
bool Call::flag(const char* name) { return value_of(name, "bool").text == "True"; }

int Call::choice(const char* name, std::initializer_list<const char*> options) {
  const auto found = std::find(options.begin(), options.end(), value_of(name, "str").text);
  if (found == options.end()) fail("%s is none of the options", name);
  return found - options.begin();
}

View Call::output(DType dtype, int rank, const int64_t* shape) {
  Value& value = request.outputs.emplace_back();
  value.name = "the output";
  value.shape.assign(shape, shape + rank);
  value.strides.assign(rank, 1);
  for (int d = rank - 2; d >= 0; --d) value.strides[d] = value.strides[d + 1] * shape[d + 1];
  value.view = view_of(value, nullptr, dtype);
  value.view.data = request.blocks.emplace_back(value.view.numel * value.view.itemsize, 0).data;
  return value.view;
}

View Call::output_like(const View& view) { return output(view.dtype, view.rank, view.shape); }

int threads_for(double) { return kThreads; }

// Even the smallest job is split, so that small cases have several ranges.
void run_ranges(int64_t count, double, RangeFunction function, const void* context) {
  for (int share = kThreads - 1; share >= 0; --share) {
    Arena scratch;
    const int64_t begin = count * share / kThreads, end = count * (share + 1) / kThreads;
    if (begin < end) function(context, begin, end, scratch);
  }
}

}  // namespace kc

int main() {
  using namespace kc;
  std::ios::sync_with_stdio(false);
  const std::vector<std::pair<const KernelDefinition*, Target>> variants = {
#define KC_VARIANT(symbol, target) {&symbol, find_target(target)},
#include "variants.inc"
  };
  for (const auto& [kernel, target] : variants)
    std::cout << kernel->op << '|' << target.variant << '|' << target.features << '|' << target.runnable << '|'
              << kernel->parameters << '\n';
  std::cout << std::endl;
  for (;;) {
    const KernelDefinition* kernel = variants.at(next<size_t>()).first;
    receive();
    try {
      const Signature signature;
      Call call(signature, nullptr, 0, nullptr);
      kernel->run(call);
      reply();
    } catch (const std::exception& error) {
      std::cout << "error " << error.what() << '\n';
    }
    std::cout.flush();
  }
}
