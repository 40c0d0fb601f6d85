// The inner loops of attention: register-blocked products, and the steps of a softmax.
#pragma once

#include "kernels/kernel.h"
#include "simd/columns.h"
#include "simd/math.h"

namespace kc {
namespace {
namespace tiles {

// A panel is the query rows that are scored together, side by side in the lanes of kPanelVectors vectors.
constexpr int kPanelVectors = kRegisters == 32 && kLanes == 4 ? 4 : 2;
constexpr int kPanel = kPanelVectors * kLanes;
constexpr int kPanelKeys = kRegisters == 32 && kPanelVectors == 2 ? 8 : 6;
constexpr int kFewRows = kRegisters / 16 + 2;  // times four vectors of sums, they leave room for the operands
constexpr int kScoredRows = kRegisters / 4;    // that share the transposing of keys
constexpr float kHidden = -__builtin_inff();

template <int N>
struct Count {
  static constexpr int value = N;
};

// Calls body with Count<count>, for a count from 1 to Most.
template <int Most, class Body>
KC_INLINE inline void with_count(int count, Body body) {
  if constexpr (Most > 1)
    if (count < Most) return with_count<Most - 1>(count, body);
  body(Count<Most>{});
}

// Calls body(first, Count) on groups of at most `Most` rows. None is a single row unless all are.
template <int Most = kFewRows, class Body>
KC_INLINE inline void for_row_groups(int rows, Body body) {
  for (int row = 0, size; row < rows; row += size) {
    size = rows - row == Most + 1 ? Most - 1 : smaller(Most, rows - row);
    with_count<Most>(size, [&](auto count) KC_INLINE { body(row, count); });
  }
}

inline int row_groups(int rows) { return (rows + kFewRows - 1) / kFewRows; }

// Rows of adjacent elements, `step` bytes apart, that can be read in whole vectors.
struct Matrix {
  const char* data;
  int64_t step;

  Matrix from(int64_t row) const { return {data + row * step, step}; }
  template <class T>
  const T* row(int64_t index) const {
    return reinterpret_cast<const T*>(data + index * step);
  }
};

// Shares out the prefetching of a block's rows among passes over another block, so that memory is never idle.
class Lookahead {
 public:
  Lookahead(Matrix coming, int64_t row_bytes, int count)
      : next_(coming), count_(count), dense_(coming.step == row_bytes) {}

  // For a pass that fetches `bytes` bytes for each key. Adjacent rows are fetched in the order of their addresses.
  Matrix share(int64_t bytes) {
    const Matrix result = {next_.data, dense_ ? bytes : next_.step};
    next_.data += dense_ ? bytes * count_ : bytes;
    return result;
  }

 private:
  Matrix next_;
  int count_;
  bool dense_;
};

// scores[key][lane] for `Keys` keys, from queries[feature][lane]. It raises `peaks` to them.
template <int Keys, int Vectors>
KC_INLINE inline void score_keys(const float* queries, Matrix keys, int64_t dim, float* scores, float* peaks) {
  F32 sums[Keys][Vectors] = {};
#pragma GCC unroll 2
  for (int64_t d = 0; d < dim; ++d) {
    F32 query[Vectors];
#pragma GCC unroll 4
    for (int j = 0; j < Vectors; ++j) query[j] = load(queries + d * kPanel + j * kLanes);
#pragma GCC unroll 8
    for (int i = 0; i < Keys; ++i) {
      const F32 key = splat(keys.row<float>(i)[d]);
#pragma GCC unroll 4
      for (int j = 0; j < Vectors; ++j) sums[i][j] = mul_add(key, query[j], sums[i][j]);
    }
  }
#pragma GCC unroll 4
  for (int j = 0; j < Vectors; ++j) {
    F32 peak = load(peaks + j * kLanes);
#pragma GCC unroll 8
    for (int i = 0; i < Keys; ++i) store(scores + i * kPanel + j * kLanes, sums[i][j]), peak = max_of(sums[i][j], peak);
    store(peaks + j * kLanes, peak);
  }
}

// Takes up to three keys more than `count`, and returns how many it took.
template <int Vectors>
__attribute__((noinline)) int score_panel(const float* queries, Matrix keys, int count, int64_t dim, float* scores,
                                          float* peaks) {
  int key = 0;
  for (; count - key > 4 && (count - key != 8 || kPanelKeys == 8); key += kPanelKeys)
    score_keys<kPanelKeys, Vectors>(queries, keys.from(key), dim, scores + key * kPanel, peaks);
  for (; key < count; key += 4) score_keys<4, Vectors>(queries, keys.from(key), dim, scores + key * kPanel, peaks);
  return key;
}

constexpr int kScoredKeys = 2 * kLanes;

// scores[row][key] from queries[row][feature], for kScoredKeys keys. Each step fetches as many lines as it reads: the
// adjacent ones from `ahead` on, or else one line of each row of `ahead` after another.
template <int Rows, class T, bool Adjacent>
__attribute__((noinline)) void score_some(const float* queries, Matrix keys, int64_t dim, float* scores, int pitch,
                                          Matrix ahead) {
  constexpr int kLines = kScoredKeys * Columns<T>::kCount * sizeof(T) / 64;
  F32 sums[Rows][2] = {};
  int rows_left = kScoredKeys;
  add_columns<T>(EvenRows<kScoredKeys>(keys.data, keys.step), dim, queries, dim, sums, [&]() KC_INLINE {
    const int64_t stride = Adjacent ? 64 : ahead.step;
#pragma GCC unroll 8
    for (int i = 0; i < kLines; ++i) prefetch(ahead.data, i * stride);
    ahead.data += kLines * stride;
    if (!Adjacent && !(rows_left -= kLines)) rows_left = kScoredKeys, ahead.data += 64 - kScoredKeys * stride;
  });
#pragma GCC unroll 8
  for (int r = 0; r < Rows; ++r) store_two(scores + r * pitch, sums[r][0], sums[r][1], false);
}

// The same for `count` keys, and as many `coming` ones. It writes kScoredKeys scores at least.
template <int Rows, class T>
void score_rows(const float* queries, Matrix keys, int count, int64_t dim, float* scores, int pitch, Matrix coming) {
  if (count < kScoredKeys) {
    F32 sums[Rows][2] = {};
    add_columns<T>(FewerRows<kScoredKeys>(keys.data, keys.step, count), dim, queries, dim, sums, [] {});
#pragma GCC unroll 8
    for (int r = 0; r < Rows; ++r) store_two(scores + r * pitch, sums[r][0], sums[r][1], false);
    return;
  }
  const auto score = coming.step == dim * int64_t{sizeof(T)} ? score_some<Rows, T, true> : score_some<Rows, T, false>;
  for (int next = 0; next < count; next += kScoredKeys) {
    const int key = smaller(next, count - kScoredKeys);
    score(queries, keys.from(key), dim, scores + key, pitch, coming.from(key));
  }
}

// Some rows' share of some keys: weight(row, key) * values[key] is added to totals[row] for each key in turn.
struct Mixture {
  const float* weights;
  int row_step, key_step;
  int count;
  float* totals;
  int64_t width;  // of a row of totals: whole vectors
  float* sums;    // of each row's weights, which only `Fetch` adds to
};

// Adds each of a row's adjacent weights in turn to its sum.
template <int Rows>
KC_INLINE inline void add_weights(const float* weights, int pitch, int count, float* sums) {
  float own[Rows];
#pragma GCC unroll 4
  for (int r = 0; r < Rows; ++r) own[r] = sums[r];
#pragma GCC unroll 4
  for (int i = 0; i < count; ++i)
#pragma GCC unroll 4
    for (int r = 0; r < Rows; ++r) own[r] += weights[r * pitch + i];
#pragma GCC unroll 4
  for (int r = 0; r < Rows; ++r) sums[r] = own[r];
}

template <int Rows, int Vectors, class T, bool Fetch>
__attribute__((noinline)) void mix_tile(const Mixture& mixture, int row, int64_t column, Matrix values, Matrix coming) {
  float* const totals = mixture.totals + row * mixture.width + column;
  const int64_t width = mixture.width;
  F32 sums[Rows][Vectors];
#pragma GCC unroll 8
  for (int r = 0; r < Rows; ++r)
#pragma GCC unroll 8
    for (int j = 0; j < Vectors; ++j) sums[r][j] = load(totals + r * width + j * kLanes);
  const int64_t row_step = mixture.row_step, key_step = Fetch ? 1 : mixture.key_step;
  const float* weights = mixture.weights + row * row_step;
  const int64_t count = mixture.count;
  // Where there are registers for them, the weights' own sums cost nothing here.
  constexpr bool kSums = Fetch && Rows * (Vectors + 2) < kRegisters;
  F32 weight_sums[Rows] = {};
  if (Fetch && !kSums && !column) add_weights<Rows>(weights, row_step, count, mixture.sums + row);
#pragma GCC unroll 8
  for (int r = 0; r < Rows * kSums; ++r) weight_sums[r] = splat(mixture.sums[row + r]);
#pragma GCC unroll 2
  for (int64_t key = 0; key < count; ++key) {
    if constexpr (Fetch)
#pragma GCC unroll 8
      for (size_t byte = 0; byte < Vectors * kLanes * sizeof(T); byte += 64)
        prefetch(coming.data, key * coming.step + byte);
    F32 weight[Rows];
#pragma GCC unroll 8
    for (int r = 0; r < Rows; ++r) {
      weight[r] = splat(weights[r * row_step + key * key_step]);
      if (kSums) weight_sums[r] += weight[r];
    }
#pragma GCC unroll 8
    for (int j = 0; j < Vectors; ++j) {
      const F32 value = load(values.row<T>(key) + column + j * kLanes);
#pragma GCC unroll 8
      for (int r = 0; r < Rows; ++r) sums[r][j] = mul_add(value, weight[r], sums[r][j]);
    }
  }
#pragma GCC unroll 8
  for (int r = 0; r < Rows; ++r)
#pragma GCC unroll 8
    for (int j = 0; j < Vectors; ++j) store(totals + r * width + j * kLanes, sums[r][j]);
  if (!kSums || column) return;
#pragma GCC unroll 8
  for (int r = 0; r < Rows; ++r) mixture.sums[row + r] = weight_sums[r][0];
}

// With `Fetch`, a row's weights are adjacent and `coming` is fetched meanwhile.
template <class T, bool Fetch>
void mix(const Mixture& mixture, int rows, Matrix values, Lookahead coming = {{}, 0, 0}) {
  for (int64_t column = 0, vectors; column < mixture.width; column += vectors * kLanes) {
    vectors = (mixture.width - column) / kLanes;
    // With four chains, a single row would wait for each product.
    vectors = Fetch && rows == 1 && vectors >= 8 ? 8 : vectors >= 4 ? 4 : vectors >= 2 ? 2 : 1;
    const int bytes =
        Fetch ? static_cast<int>(vectors * kLanes * sizeof(T) + row_groups(rows) - 1) / row_groups(rows) : 0;
    if constexpr (Fetch)
      if (vectors == 8) {
        mix_tile<1, 8, T, Fetch>(mixture, 0, column, values, coming.share(bytes));
        continue;
      }
    for_row_groups(rows, [&](int row, auto size) KC_INLINE {
      constexpr int kRows = decltype(size)::value;
      const auto tile = vectors == 4   ? mix_tile<kRows, 4, T, Fetch>
                        : vectors == 2 ? mix_tile<kRows, 2, T, Fetch>
                                       : mix_tile<kRows, 1, T, Fetch>;
      tile(mixture, row, column, values, coming.share(bytes));
    });
  }
}

// Weights under 1e-30 are zero, since their products would be subnormal, and slow.
inline I32 is_negligible(F32 x) { return x < -69.f; }

// e^x for x <= 0, or NaN. Rounding x log2(e) costs no more than rounding the score did.
KC_INLINE inline F32 weight_of(F32 x) {
  constexpr float kRounder = 0x1.8p23f + 127, kLog2E = 1.44269504f;
  const F32 rounded = mul_add(x, splat(kLog2E), splat(kRounder));
  const F32 r = mul_add(x, splat(kLog2E), kRounder - rounded);
  const F32 power = polynomial(r, 1.f, 0.693147004f, 0.240222424f, 0.0555073358f, 0.00967151299f, 0.00132647273f);
  return (F32)((I32)(power * (F32)((U32)rounded << 23)) & ~is_negligible(x));
}

// A hidden key's score is dropped, even if it is NaN.
inline F32 biased(F32 score, F32 bias) { return bias == kHidden ? bias : score + bias; }

inline void transpose(F32 (&rows)[kLanes]) {
#pragma GCC unroll 4
  for (int stage = 1; stage < kLanes; stage *= 2) {
    F32 zipped[kLanes];
#pragma GCC unroll 8
    for (int i = 0; i < kLanes / 2; ++i) {
      zipped[2 * i] = zip_low(rows[i], rows[i + kLanes / 2]);
      zipped[2 * i + 1] = zip_high(rows[i], rows[i + kLanes / 2]);
    }
#pragma GCC unroll 16
    for (int i = 0; i < kLanes; ++i) rows[i] = zipped[i];
  }
}

// panel[column][lane] = combine(itself, rows[lane][column]) for kLanes rows, and whole vectors of columns.
template <class Combine>
void merge_transposed(const float* const* rows, int64_t columns, float* panel, Combine combine) {
  for (int64_t column = 0; column < columns; column += kLanes) {
    F32 block[kLanes];
#pragma GCC unroll 16
    for (int i = 0; i < kLanes; ++i) block[i] = load(rows[i] + column);
    transpose(block);
#pragma GCC unroll 16
    for (int i = 0; i < kLanes; ++i) {
      float* target = panel + (column + i) * kPanel;
      store(target, combine(load(target), block[i]));
    }
  }
}

// The largest of `floor` and `count` vectors that are `step` floats apart. A NaN is passed over, and shows in its
// weight.
inline F32 peak_of(const float* scores, int count, int step, F32 floor) {
  F32 even = floor, odd = floor;
  for (int i = 0; i < count; i += 2) {
    even = max_of(load(scores + i * step), even);
    odd = max_of(load(scores + smaller(i + 1, count - 1) * step), odd);
  }
  return max_of(even, odd);
}

// Turns those scores into weights. Each in turn is added to `sums`, and those other than zero are taken off `left`.
template <bool Sums, bool Counts>
KC_INTERLEAVED void weigh(const float* scores, float* weights, int count, int step, F32 peak, float* sums = nullptr,
                          int32_t* left = nullptr) {
  F32 sum = Sums ? load(sums) : F32{};
  I32 zeros = {};
#pragma GCC unroll 4
  for (int i = 0; i < count; ++i) {
    const F32 distance = load(scores + i * step) - peak, weight = weight_of(distance);
    store(weights + i * step, weight);
    sum += weight;
    zeros -= is_negligible(distance);
  }
  if (Sums) store(sums, sum);
  if (Counts) write_as(left, read_as<I32>(left) - count + zeros);
}

}  // namespace tiles
}  // namespace
}  // namespace kc
