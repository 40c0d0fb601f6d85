// targets: portable avx2 avx512_vnni neon
//
// Each choice of an expert by a row is a "pair". Pairs are sorted by expert, so that an expert's weights are read once
// for all of its rows. Their outputs are kept apart, and each row then adds its own in the order of k.
#include "kernels/activations.h"
#include "kernels/matmul/floats.h"
#include "kernels/matmul/multiply.h"
#include "kernels/rows.h"

namespace kc {
namespace {
namespace matmul {

// One matrix for each expert: dense and 3-D, or quantized, with all of their outputs in turn.
class Stack {
 public:
  Stack(Call& call, const char* name) {
    if (call.is_quantized(name)) {
      weight_ = read_quantized_weight(call, name);
      return;
    }
    whole_ = call.tensor(name, kFloats);
    call.require_rank(whole_, 3, 3);
    View first = whole_;
    first.rank = 2, ++first.shape, ++first.strides;
    weight_ = dense_weight(first, 0);
  }

  const Weight& weight() const { return weight_; }
  int64_t count(int64_t outputs) const {
    return whole_.name ? whole_.shape[0] : outputs ? weight_.outputs / outputs : 0;
  }

  void require_shape(Call& call, int64_t count, int64_t outputs, int64_t inputs) {
    const int64_t shape[] = {count, outputs, inputs};
    whole_.name ? call.require_shape(whole_, 3, shape)
                : require_weight_shape(call, weight_, product_or_most(count, outputs), inputs);
    outputs_ = outputs;
  }

  // Multiplies by some of an expert's outputs, and gives their place in `room`, whose rows have kTile to spare: an
  // expert's codes may begin within a tile.
  Rows<float> product(int64_t expert, const Input& input, Range rows, Range outputs, Rows<float> room) const {
    if (whole_.name) {
      Weight own = weight_;
      own.data += expert * whole_.strides[0];
      multiply(own, input, rows, outputs, room);
      return room;
    }
    const int64_t first = expert * outputs_ + outputs.begin, skipped = first % kTile;
    const Range tiles = {first - skipped, first + outputs.size()};
    if (input.rounded() || !weight_.inputs) {
      multiply(weight_, input, rows, tiles, room);
    } else {  // `multiply` would sum in another order for few rows than for many
      const Unpack unpack = weight_.bits == 8 ? unpack_codes<8> : unpack_codes<4>;
      for_each_panel(rows.size(), tiles, room, [&](int64_t output, int64_t row, int64_t count, Rows<float> target) {
        KC_FLOAT_TARGET::float_panel(weight_, unpack, output, input.floats(rows.begin + row), count, target);
      });
    }
    return room.from(0, skipped);
  }

 private:
  Weight weight_;
  View whole_ = {};
  int64_t outputs_ = 0;
};

// A checked copy, since another thread could change the tensor once the GIL is released.
const int64_t* read_indices(Call& call, const View& indices, int64_t count) {
  int64_t* const copy = take<int64_t>(call.scratch, indices.numel);
  for (int64_t pair = 0, k = indices.shape[1]; pair < indices.numel; ++pair) {
    const char* element = indices.data + pair / k * indices.strides[0] + pair % k * indices.strides[1];
    copy[pair] =
        indices.dtype == kI64 ? read_as<int64_t>(element) : static_cast<int64_t>(read_number(element, indices.dtype));
    if (copy[pair] < 0 || copy[pair] >= count)
      call.fail("indices must be experts from 0 to %lld; got %lld", (long long)(count - 1), (long long)copy[pair]);
  }
  return copy;
}

// Pairs in the order of their experts, in groups of at most kRowBlock that share one.
class Groups {
 public:
  Groups(Arena& arena, int64_t experts, int64_t most_pairs)
      : experts_(experts), next_(take<int64_t>(arena, experts)), places_(take<int64_t>(arena, most_pairs)),
        groups_(take<Group>(arena, smaller(most_pairs, experts + most_pairs / kRowBlock))) {}

  void sort(const int64_t* indices, int64_t pairs) {
    __builtin_memset(next_, 0, experts_ * sizeof(int64_t));
    for (int64_t pair = 0; pair < pairs; ++pair) ++next_[indices[pair]];
    pairs_ = count_ = 0;
    for (int64_t expert = 0; expert < experts_; ++expert) {
      const int64_t size = next_[expert], end = pairs_ + size;
      const int64_t height = size > kRowBlock ? round_up(ceil_div(size, ceil_div(size, kRowBlock)), 4) : size;
      for (int64_t row = pairs_; row < end; row += height)
        groups_[count_++] = {expert, {row, smaller(row + height, end)}};
      next_[expert] = pairs_, pairs_ = end;
    }
    for (int64_t pair = 0; pair < pairs; ++pair) places_[pair] = next_[indices[pair]]++;
  }

  int64_t place(int64_t pair) const { return places_[pair]; }

  // Calls body(expert, rows, outputs, room) from every thread, on strips that cover each group's `outputs`. `room` is
  // for the sums of `products` such strips, one below the other. Threads share groups of one row each evenly, and take
  // others in turn.
  template <class Body>
  void for_each_strip(int64_t outputs, int64_t inputs, int products, const Body& body) const {
    constexpr int64_t kMostSums = 8192;
    const int64_t panels = ceil_div(outputs, kPanel), tasks = count_ * panels;
    const double work = (pairs_ / 4.0 + 0.75 * count_) * products * outputs * (inputs + 4);
    int64_t taken = 0;
    parallel_for(tasks, work, [&](int64_t task, int64_t end, Arena&) {
      const int64_t share = end - task, bite = round_up(ceil_div(tasks, 32), 64 / kPanel);
      const bool in_turn = pairs_ > count_ && share < tasks;
      do {
        if (in_turn) end = smaller(tasks, (task = __atomic_fetch_add(&taken, bite, __ATOMIC_RELAXED)) + bite);
        while (task < end) {
          const Group& group = groups_[task / panels];
          const int64_t first = task % panels, height = group.rows.size();
          const int64_t count = smaller(smaller(end - task, panels - first), ceil_div(kMostSums, height * kPanel));
          Arena scratch;
          body(group.expert, group.rows, Range{first * kPanel, smaller((first + count) * kPanel, outputs)},
               take_rows<float>(scratch, products * height, count * kPanel + kTile));
          task += count;
        }
      } while (in_turn && end < tasks);
    });
  }

 private:
  struct Group {
    int64_t expert;
    Range rows;
  };
  int64_t experts_, pairs_ = 0, count_ = 0;
  int64_t *next_, *places_;
  Group* groups_;
};

// Rows to take at once. Each pass reads all experts again, so it holds far more than one of a linear layer.
int64_t rows_per_mixture_pass(int64_t rows, int64_t elements_per_row) {
  constexpr int64_t kMostElements = 1 << 24;
  return ceil_div(rows, ceil_div(rows, ceil_div(kMostElements, elements_per_row)));
}

void experts(Call& call) {
  const View x = call.tensor("x", kFloats), indices = call.tensor("indices", kIntegers);
  const View weights = call.tensor("weights", kFloats);
  call.require_rank(x, 2, 2);
  call.require_rank(indices, 2, 2);
  const int64_t rows = x.shape[0], hidden = x.shape[1], k = indices.shape[1], choices[] = {rows, k};
  call.require_shape(indices, 2, choices);
  call.require_shape(weights, 2, choices);
  Stack gate_up(call, "gate_up"), down(call, "down");
  const int64_t count = down.count(hidden), features = down.weight().inputs;
  down.require_shape(call, count, hidden, features);
  gate_up.require_shape(call, count, product_or_most(2, features), hidden);
  const Activation activation = read_activation(call);
  const bool may_round = call.flag("quantize_input");
  const int64_t* chosen = read_indices(call, indices, count);
  const View out = call.output_like(x);
  if (!out.numel) return;
  if (!k) return static_cast<void>(__builtin_memset(out.data, 0, out.numel * out.itemsize));

  const int64_t step = rows_per_mixture_pass(rows, product_or_most(k, hidden + features)), most = step * k;
  const Input input(call.scratch, most, may_round, gate_up.weight());
  const Input activated(call.scratch, most, may_round, down.weight());
  // First each pair's inner features, and then its output.
  const Rows<float> held = take_rows<float>(call.scratch, most, features > hidden ? features : hidden);
  Groups groups(call.scratch, count, most);
  for (int64_t done = 0; done < rows; done += step) {
    const int64_t height = smaller(step, rows - done), pairs = height * k;
    groups.sort(chosen + done * k, pairs);
    parallel_for(height, 4.0 * pairs * hidden, [&](int64_t begin, int64_t end, Arena& scratch) {
      RowReader<float> reader(x, done + begin, scratch);
      for (int64_t row = begin; row < end; ++row) {
        const float* values = reader.next();
        for (int64_t j = 0; j < k; ++j) input.set_row(groups.place(row * k + j), values);
      }
    });
    groups.for_each_strip(features, hidden, 2, [&](int64_t expert, Range these, Range outputs, Rows<float> room) {
      const Range of_up = {features + outputs.begin, features + outputs.end};
      const Rows<float> gates = gate_up.product(expert, input, these, outputs, room);
      const Rows<float> ups = gate_up.product(expert, input, these, of_up, room.from(these.size()));
      for (int64_t r = 0; r < these.size(); ++r)
        apply_gate(activation, gates[r], ups[r], held[these.begin + r] + outputs.begin, outputs.size());
    });
    parallel_for(pairs, 4.0 * pairs * features, [&](int64_t begin, int64_t end, Arena&) {
      for (int64_t pair = begin; pair < end; ++pair) activated.set_row(pair, held[pair]);
    });
    groups.for_each_strip(hidden, features, 1, [&](int64_t expert, Range these, Range outputs, Rows<float> room) {
      const Rows<float> sums = down.product(expert, activated, these, outputs, room);
      for (int64_t r = 0; r < these.size(); ++r)
        convert(sums[r], held[these.begin + r] + outputs.begin, outputs.size());
    });
    parallel_for(height, 1.0 * pairs * hidden, [&](int64_t begin, int64_t end, Arena& scratch) {
      RowReader<float> reader(weights, done + begin, scratch);
      for (int64_t row = begin; row < end; ++row) {
        const float* shares = reader.next();
        with_float_type(out.dtype, [&](auto element) {
          auto* target = reinterpret_cast<decltype(element)*>(out.data) + (done + row) * hidden;
          for_each_vector(hidden, [&](int64_t i, auto lanes) KC_INLINE {
            F32 sum = {};
            for (int64_t j = 0; j < k; ++j)
              sum = mul_add(load(held[groups.place(row * k + j)] + i, lanes), splat(shares[j]), sum);
            store(target + i, sum, lanes);
          });
        });
      }
    });
  }
}

}  // namespace matmul
}  // namespace

KC_KERNEL("experts", "x, gate_up, down, indices, weights, activation='silu', *, quantize_input=False", matmul::experts);

}  // namespace kc
