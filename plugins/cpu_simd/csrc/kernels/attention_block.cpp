// targets: avx2 avx512_vnni neon
#include "kernels/attention.h"
#include "kernels/block.h"
#include "kernels/rotation.h"

namespace kc {
namespace {
namespace block {

// The query, key or value projection, and its place in a row that holds all three, each from the start of a panel.
struct Part {
  Weight weight;
  const float *bias, *gains;
  int64_t begin;

  int64_t end() const { return begin + round_up(weight.outputs, kPanel); }
};

// One pass over the three weights, so that the threads meet once.
void project(const Part (&parts)[3], const Input& input, int64_t rows, Rows<float> out) {
  const double work = product_work(parts[0].weight, rows) + 2 * product_work(parts[1].weight, rows);
  parallel_pieces(rows, parts[2].end(), work, [&](Range these, Range outputs, Arena&) {
    for (const Part& part : parts) {
      const int64_t first = outputs.begin > part.begin ? outputs.begin - part.begin : 0;
      const int64_t last = smaller(outputs.end - part.begin, part.weight.outputs);
      if (first < last) multiply(part.weight, input, these, {first, last}, out.from(these.begin, part.begin + first));
    }
  });
}

// Takes a token's projected heads through bias, norm and rotation, into the queries and the cache.
struct Heads {
  const Part (&parts)[3];
  View cos, sin, keys, values;  // the tables are broadcast over the batch
  RmsNorm norm;

  void finish(Range rows, Rows<float> projected, Rows<float> queries) const {
    const int64_t seq = cos.shape[1], pairs = cos.shape[2], dim = norm.columns;
    parallel_for(rows.size(), 3.0 * rows.size() * parts[2].end(), [&](int64_t begin, int64_t end, Arena& scratch) {
      // Without pairs the tables are empty, and the readers get a view that they can walk.
      RowReader<float> cosines(pairs ? cos : keys, pairs ? rows.begin + begin : 0, scratch);
      RowReader<float> sines(pairs ? sin : keys, pairs ? rows.begin + begin : 0, scratch);
      float* key = take<float>(scratch, dim);
      for (int64_t row = begin; row < end; ++row) {
        const float *c = pairs ? cosines.next() : nullptr, *s = pairs ? sines.next() : nullptr;
        const auto rotate = [&](const float* head, float* target) {
          rotate_halves(head, c, s, target, pairs);
          convert(head + 2 * pairs, target + 2 * pairs, dim - 2 * pairs);
        };
        const int64_t token = rows.begin + row, sample = token / seq, place = keys.shape[2] - seq + token % seq;
        for (int64_t first = 0; first < parts[0].weight.outputs; first += dim)
          rotate(adjusted(parts[0], projected[row], first), queries[token] + first);
        round_to(keys.dtype, queries[token], parts[0].weight.outputs);
        for (int64_t head = 0; head < keys.shape[1]; ++head) {
          rotate(adjusted(parts[1], projected[row], head * dim), key);
          write_head(key, keys, sample, head, place);
          write_head(adjusted(parts[2], projected[row], head * dim), values, sample, head, place);
        }
      }
    });
  }

  // The head that starts at output `first`, with its bias and norm.
  const float* adjusted(const Part& part, float* row, int64_t first) const {
    float* head = row + part.begin + first;
    if (part.bias)
      for_each_vector(norm.columns, [&](int64_t i, auto lanes) KC_INLINE {
        store(head + i, load(head + i, lanes) + load(part.bias + first + i, lanes), lanes);
      });
    round_to(keys.dtype, head, norm.columns);
    if (part.gains) norm.apply(head, part.gains, head), round_to(keys.dtype, head, norm.columns);
    return head;
  }
};

void attention_block(Call& call) {
  const View x = call.tensor("x", kFloats);
  const View keys = call.tensor("keys", x.dtype), values = call.tensor("values", x.dtype);
  const View cos = call.tensor("cos", kFloats), sin = call.tensor("sin", kFloats);
  call.require_rank(x, 3, 3);
  call.require_rank(keys, 4, 4);
  call.require_rank(cos, 3, 3);
  call.require_shape(values, 4, keys.shape);
  call.require_shape(sin, 3, cos.shape);
  const int64_t batch = x.shape[0], seq = x.shape[1], hidden = x.shape[2], total = keys.shape[2], dim = keys.shape[3];
  int64_t key_width;
  if (keys.shape[0] != batch || total < seq || __builtin_mul_overflow(keys.shape[1], dim, &key_width) || !key_width)
    call.fail("keys must be [batch, key heads, total, dim], with a place for each token of x");
  if (cos.shape[2] > dim / 2) call.fail("cos must have at most one angle for each pair of a head's features");
  const Weight q = read_weight(call, "q_weight");
  if (!q.outputs || q.outputs % key_width) call.fail("q_weight must have a multiple of the key heads times dim rows");
  require_weight_shape(call, q, q.outputs, hidden);

  Part parts[3] = {
      {q, read_floats(call, "q_bias", q.outputs), read_floats(call, "q_norm", dim), 0},
      {read_projection(call, "k_weight", key_width, hidden), read_floats(call, "k_bias", key_width),
       read_floats(call, "k_norm", dim), 0},
      {read_projection(call, "v_weight", key_width, hidden), read_floats(call, "v_bias", key_width), nullptr, 0},
  };
  const Weight o = read_projection(call, "o_weight", hidden, q.outputs);
  const float* o_bias = read_floats(call, "o_bias", hidden);
  const int64_t table_shape[] = {batch, seq, cos.shape[2]}, q_shape[] = {batch, q.outputs / dim, seq, dim};
  const int64_t scores_shape[] = {batch, q_shape[1], seq, total};
  const Heads heads = {parts, call.broadcast(cos, 3, table_shape), call.broadcast(sin, 3, table_shape), keys, values,
                       RmsNorm(dim, call.number("eps"))};
  View mask = call.optional_tensor("mask", kFloats | kBool);
  if (mask.name) mask = call.broadcast(mask, 4, scores_shape);
  const float scale = read_scale(call, dim);
  const int64_t window = read_window(call, total);
  const bool may_round = call.flag("quantize_input");
  const Stream stream(call, x);
  if (!batch || !seq) return;
  if (!hidden) call.fail("x must have at least one feature");

  // The queries are made first, so that a width beyond memory is refused before sizes are added up.
  const int64_t rows = batch * seq;
  const Rows<float> queries = take_rows<float>(call.scratch, rows, q.outputs);
  const Rows<float> attended = take_rows<float>(call.scratch, rows, q.outputs);
  parts[1].begin = parts[0].end();
  parts[2].begin = parts[1].end();
  const int64_t step = rows_per_pass(rows, hidden + parts[2].end());
  const Input normed(call.scratch, step, may_round, q, parts[1].weight, parts[2].weight);
  const Rows<float> projected = take_rows<float>(call.scratch, step, parts[2].end());
  for (int64_t done = 0; done < rows; done += step) {
    const Range pass = {done, smaller(done + step, rows)};
    stream.normalize(pass, normed);
    project(parts, normed, pass.size(), projected);
    heads.finish(pass, projected, queries);
  }
  const View q_view = by_head(queries[0], kF32, queries.pitch, q_shape, call.scratch);
  const View out_view = by_head(attended[0], kF32, attended.pitch, q_shape, call.scratch);
  attend({q_view, keys, values, out_view, mask, true, scale, window, 0}, call.scratch);
  parallel_for(x.dtype == kF32 ? 0 : rows, 1.0 * rows * q.outputs, [&](int64_t begin, int64_t end, Arena&) {
    for (int64_t row = begin; row < end; ++row) round_to(x.dtype, attended[row], q.outputs);
  });
  const Input mixed(call.scratch, step, may_round, o);
  for (int64_t done = 0; done < rows; done += step)
    stream.add_product({done, smaller(done + step, rows)}, attended.from(done), mixed, o, o_bias);
}

}  // namespace block
}  // namespace

KC_KERNEL("attention_block",
          "x, norm_weight, q_weight, k_weight, v_weight, o_weight, cos, sin, keys, values, mask=None, q_bias=None, "
          "k_bias=None, v_bias=None, o_bias=None, q_norm=None, k_norm=None, eps=1e-06, scale=None, window=None, "
          "quantize_input=False",
          block::attention_block);

}  // namespace kc
