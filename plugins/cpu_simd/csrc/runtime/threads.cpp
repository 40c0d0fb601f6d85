// Splitting a kernel's tasks over torch's OpenMP threads.
#include "runtime/python.h"

#include <pthread.h>

#include <algorithm>
#include <cstdio>
#include <cstring>
#include <exception>

#ifdef _OPENMP
#include <omp.h>
#endif

namespace kc {
namespace {

// Roughly ten microseconds of work: below it, waking threads or retaking the GIL costs more than it saves.
constexpr double kLargeWork = 65536;

// libgomp's threads do not survive a fork, and a parallel region in the child would wait for them for ever.
bool forked = false;

// The fork may have come before this module was loaded. Linux marks a process that has forked and not exec'ed.
bool was_forked() {
  constexpr unsigned kForkedWithoutExec = 0x40;
  char stat[256] = {};
  if (FILE* file = std::fopen("/proc/self/stat", "re")) {
    stat[std::fread(stat, 1, sizeof stat - 1, file)] = 0;
    std::fclose(file);
  }
  unsigned flags = 0;
  if (const char* name_end = std::strrchr(stat, ')')) std::sscanf(name_end, ") %*s %*s %*s %*s %*s %*s %u", &flags);
  return flags & kForkedWithoutExec;
}

int thread_count() {
  if (forked) return 1;
  const long count = PyLong_AsLong(Owned(checked(PyObject_CallNoArgs(torch.get_num_threads))).get());
  if (PyErr_Occurred()) throw PythonError{};
  return static_cast<int>(std::max(count, 1L));
}

}  // namespace

void watch_for_forks() {
  forked = was_forked();
  if (pthread_atfork(nullptr, nullptr, [] { forked = true; }) != 0) throw std::bad_alloc();
}

int threads_for([[maybe_unused]] double work) {
#ifdef _OPENMP
  if (work >= kLargeWork) return thread_count();
#endif
  return 1;
}

void run_ranges(int64_t count, double work, RangeFunction function, const void* context) {
  if (count <= 0) return;
  if (work < kLargeWork) {
    Arena scratch;
    return function(context, 0, count, scratch);
  }
  std::exception_ptr failure;
  bool failed = false;
  const auto run_share = [&](int64_t index, int64_t shares) {
    const auto start = [&](int64_t i) { return count / shares * i + std::min(i, count % shares); };
    try {
      Arena scratch;
      if (start(index) < start(index + 1)) function(context, start(index), start(index + 1), scratch);
    } catch (...) {
      if (!__atomic_test_and_set(&failed, __ATOMIC_RELAXED)) failure = std::current_exception();
    }
#ifdef __x86_64__
    __builtin_ia32_sfence();  // streamed stores are not ordered with the others
#endif
  };
  [[maybe_unused]] const int threads = count > 1 ? thread_count() : 1;
  PyThreadState* state = PyEval_SaveThread();
#ifdef _OPENMP
  if (threads > 1) {
    // Always the whole team: libgomp ends the threads that a smaller one leaves out, and torch would start them again.
#pragma omp parallel num_threads(threads)
    run_share(omp_get_thread_num(), omp_get_num_threads());
  } else
#endif
    run_share(0, 1);
  PyEval_RestoreThread(state);
  if (failure) std::rethrow_exception(failure);
}

}  // namespace kc
