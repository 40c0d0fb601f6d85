// What the register-blocked loops share. They hold one output in each lane, and a few rows by one panel of outputs.
#pragma once

#include "kernels/matmul/weight.h"

#define KC_UNROLL _Pragma("GCC unroll 16")

namespace kc {

struct Range {
  int64_t begin, end;
  KC_INLINE int64_t size() const { return end - begin; }
};

// Rows that are `pitch` elements apart.
template <class T>
struct Rows {
  T* data;
  int64_t pitch;
  KC_INLINE T* operator[](int64_t row) const { return data + row * pitch; }
  KC_INLINE Rows from(int64_t row, int64_t column = 0) const { return {data + row * pitch + column, pitch}; }
};

namespace {

#ifdef KC_HAS_DOT
inline F32 load(const int8_t* source, Full = {}) { return __builtin_convertvector(read_levels(source), F32); }
inline F32 load(const int8_t* source, Tail tail) {
  int8_t padded[kLanes] = {};
  for (int i = 0; i < tail.count; ++i) padded[i] = source[i];
  return load(padded);
}
#endif

namespace matmul {

constexpr int kPanel = kLanes == 16 ? 2 * kTile : kTile;
constexpr int kVectors = kPanel / kLanes;
constexpr int kPanelBytes = 16384;  // of a weight unpacked on the stack: half of a small L1 cache
constexpr int64_t kRowBlock = 128;  // rows that share an unpacked panel: they should stay in the L2 cache

inline int64_t round_up(int64_t count, int64_t step) { return ceil_div(count, step) * step; }

// For a size that Arena::take will then refuse.
inline int64_t product_or_most(int64_t a, int64_t b) {
  int64_t product;
  return __builtin_mul_overflow(a, b, &product) ? INT64_MAX : product;
}

// Rows of at least `count` elements. An odd number of cache lines spreads them over the cache's sets.
template <class T>
Rows<T> take_rows(Arena& arena, int64_t rows, int64_t count) {
  constexpr int64_t kLine = 64 / sizeof(T);
  const int64_t pitch = product_or_most(ceil_div(count, kLine) | 1, kLine);
  return {take<T>(arena, product_or_most(rows, pitch)), pitch};
}

template <int N>
struct Count {
  static constexpr int value = N;
};

template <int Most, class Body>
KC_INLINE inline void with_count(int64_t count, const Body& body) {
  if constexpr (Most > 1)
    if (count < Most) return with_count<Most - 1>(count, body);
  body(Count<Most>{});
}

// Calls body(first row, Count<rows>) on tiles of at most `Most` rows. The last two share evenly what is left, as a
// tile of one row costs nearly as much as one of two or three.
template <int Most, class Body>
KC_INLINE inline void for_each_row_tile(int64_t rows, const Body& body) {
  for (int64_t row = 0; row < rows;) {
    const int64_t left = rows - row, count = left <= Most ? left : left < 2 * Most ? (left + 1) / 2 : Most;
    with_count<Most>(count, [&](auto size) KC_INLINE { body(row, size); });
    row += count;
  }
}

// Calls body(first output, first row, rows, target) to write whole panels, and keeps of the last what `outputs` covers.
template <class Body>
KC_INLINE inline void for_each_panel(int64_t rows, Range outputs, Rows<float> out, const Body& body) {
  alignas(64) float spare[kRowBlock * kPanel];
  const int64_t step = rows <= kRowBlock ? rows : round_up(ceil_div(rows, ceil_div(rows, kRowBlock)), 4);
  for (int64_t row = 0; row < rows; row += step) {
    const int64_t count = smaller(step, rows - row);
    for (int64_t first = outputs.begin; first < outputs.end; first += kPanel) {
      const Rows<float> target = out.from(row, first - outputs.begin);
      const bool whole = first + kPanel <= outputs.end;
      body(first, row, count, whole ? target : Rows<float>{spare, kPanel});
      for (int64_t r = 0; !whole && r < count; ++r) convert(spare + r * kPanel, target[r], outputs.end - first);
    }
  }
}

// Calls body(row, vector) for each register of a tile.
template <int R, int V = kVectors, class Body>
KC_INLINE inline void for_each_register(const Body& body) {
  KC_UNROLL for (int r = 0; r < R; ++r) {
    KC_UNROLL for (int v = 0; v < V; ++v) body(r, v);
  }
}

template <int R>
KC_INLINE inline void write_tile(const F32 (&totals)[R][kVectors], Rows<float> out, bool add) {
  for_each_register<R>([&](int r, int v) KC_INLINE {
    float* target = out[r] + v * kLanes;
    store(target, add ? load(target) + totals[r][v] : totals[r][v]);
  });
}

// A position in the codes and scales of one panel of a quantized weight.
//
// No loop here prefetches past the end of a weight: in a virtual machine, each try at an unmapped page costs 100 ns.
struct Codes {
  static constexpr int64_t kAhead = 2048;

  const char *codes, *end;
  const BF16* scales = nullptr;
  int64_t next_codes, next_scales = 0;  // to the panel's second tile; 0 if the weight has none
  int64_t ahead = 0, scales_ahead = 0;  // bytes of codes, and elements of scales, to prefetch
  // From `turn` on, that would reach beyond the tile. The prefetches then move to the same tile of the next panel.
  const char* turn = nullptr;
  int64_t ahead_after_turn = 0;

  Codes(const char* tile, int64_t next) : codes(tile), end(tile), next_codes(next) {}

  Codes(const Weight& weight, int64_t first_output) {
    const int64_t tile_bytes = weight.groups * weight.group_size * weight.bits * (kTile / 8);
    const bool more = first_output + kTile < weight.outputs;
    codes = weight.data + first_output / kTile * tile_bytes;
    end = weight.data + ceil_div(weight.outputs, kTile) * tile_bytes;
    scales = weight.scales + first_output * weight.groups;
    next_codes = more ? tile_bytes : 0;
    next_scales = more ? weight.groups * kTile : 0;
    const int64_t panel_bytes = kPanel / kTile * tile_bytes;
    const bool has_next = end - codes >= 2 * panel_bytes;
    ahead = smaller(kAhead, tile_bytes);
    turn = codes + tile_bytes - ahead;
    if (has_next) ahead_after_turn = ahead + panel_bytes - tile_bytes, scales_ahead = kPanel * weight.groups;
  }

  KC_INLINE U32 word(int64_t index, int v) const {
    return read_as<U32>(codes + index * kWordBytes + v * kLanes / kTile * next_codes + v * kLanes % kTile * 4);
  }
  KC_INLINE F32 scale(int v) const { return load(scales + v * kLanes / kTile * next_scales + v * kLanes % kTile); }

  // The hardware's prefetcher stops at each page, and does not run far enough ahead of a loop that also computes.
  KC_INLINE void prefetch_word(int64_t index) const {
    KC_UNROLL for (int t = 0; t < kPanel / kTile; ++t) prefetch(codes, index * kWordBytes + ahead + t * next_codes);
  }
  // Once for each group or block.
  KC_INLINE void prefetch_scales() {
    if (codes >= turn) ahead = ahead_after_turn;
    KC_UNROLL for (int t = 0; t < kPanel / kTile; ++t) prefetch(scales, scales_ahead + t * next_scales);
  }
};

// Fetches `runs` runs of `bytes` bytes, `stride` apart, a share at a time: the next panel's, while this one is used.
class Prefetcher {
 public:
  Prefetcher(const char* base, int64_t offset, int64_t runs, int64_t stride, int64_t bytes, int64_t shares)
      : base_(base), offset_(offset), runs_(runs), stride_(stride), bytes_(bytes),
        share_(ceil_div(runs * ceil_div(bytes, 64), shares)) {}

  void fetch_share() {
    for (int64_t i = 0; i < share_ && runs_; ++i) {
      prefetch(base_, offset_ + done_);
      if ((done_ += 64) >= bytes_) done_ = 0, offset_ += stride_, --runs_;
    }
  }

 private:
  const char* base_;
  int64_t offset_, runs_, stride_, bytes_, share_, done_ = 0;
};

template <class Body>
KC_INLINE inline void with_bits(int bits, const Body& body) {
  bits == 8 ? body(Count<8>{}) : body(Count<4>{});
}

}  // namespace matmul
}  // namespace
}  // namespace kc
