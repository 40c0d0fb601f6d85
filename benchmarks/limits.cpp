// What this CPU can do at best: read memory, and multiply and add. limits.py compiles it for the CPU that it runs on.
#include <cstdint>

#if defined(__AVX512F__)
constexpr int kBytes = 64;
#elif defined(__AVX__)
constexpr int kBytes = 32;
#else
constexpr int kBytes = 16;
#endif
typedef float Floats __attribute__((vector_size(kBytes)));
typedef uint64_t Words __attribute__((vector_size(kBytes), aligned(1)));

// The sum of the words, whose number is a multiple of 512. Each thread reads `streams` parts of its share together.
template <int streams>
uint64_t sum_words(const uint64_t* words, int64_t count, int threads) {
  uint64_t total = 0;
  const int64_t part = count / streams;
#pragma omp parallel num_threads(threads) reduction(+ : total) if (count > 32768)
  {
    Words sums[streams] = {};
#pragma omp for
    for (int64_t line = 0; line < part; line += 8) {
      for (int stream = 0; stream < streams; ++stream) {
        const uint64_t* first = words + stream * part + line;
        __builtin_prefetch(first + 256 / streams);
        for (int i = 0; i < 8; i += kBytes / 8) sums[stream] += *reinterpret_cast<const Words*>(first + i);
      }
    }
    for (const Words& sum : sums)
      for (int i = 0; i < kBytes / 8; ++i) total += sum[i];
  }
  return total;
}

extern "C" uint64_t read_words(const uint64_t* words, int64_t count, int streams, int threads) {
  return streams == 1 ? sum_words<1>(words, count, threads) : sum_words<4>(words, count, threads);
}

// Does about `count` float32 multiply-adds, in chains enough to fill the pipelines, and returns how many.
extern "C" double multiply_add(int64_t count, float one, int threads) {
  constexpr int kChains = 12, kLanes = kBytes / 4, kSteps = 1 << 12;
  double total = 0;
#pragma omp parallel for num_threads(threads) reduction(+ : total)
  for (int64_t block = 0; block < count / (kChains * kLanes * kSteps); ++block) {
    Floats sums[kChains];
    for (int chain = 0; chain < kChains; ++chain) sums[chain] = Floats{} + one * chain;
    for (int step = 0; step < kSteps; ++step) {
#pragma GCC unroll 12
      for (Floats& sum : sums) sum = sum * one + one;
    }
    for (int chain = 0; chain < kChains; ++chain) total += (sums[chain][0] - chain) * kLanes;
  }
  return total;
}
