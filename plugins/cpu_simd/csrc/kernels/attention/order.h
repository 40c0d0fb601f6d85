// The order in which tasks add to the gradients that they share, so that no bit depends on the threads.
#pragma once

#include <sched.h>

#include "kernels/attention/plan.h"

namespace kc {
namespace {
namespace tiles {

inline int64_t take_turn(int64_t& taken) { return __atomic_fetch_add(&taken, 1, __ATOMIC_RELAXED); }

inline void wait_until(const int64_t& counter, int64_t least) {
  for (int tries = 0; __atomic_load_n(&counter, __ATOMIC_ACQUIRE) < least;) tries < 4096 ? ++tries : sched_yield();
}

// A task goes through its keys from the first to the last, and adds to a key's gradients only once the task before it
// has. So no thread needs sums of its own. Tasks are handed out after those that they follow, and one can always go on.
class Order {
 public:
  // A task follows those of its own key head or, `across_heads`, all earlier ones.
  Order(const Plan& plan, bool across_heads, int threads, Arena& scratch)
      : plan_(plan),
        across_heads_(across_heads),
        wave_(across_heads ? 1 : 2 * threads),
        passed_(take<Passed>(scratch, plan.tasks)) {
    for (int64_t task = 0; task < plan.tasks; ++task) passed_[task].keys = 0;
  }

  // The next task, or -1. A wave of several heads takes turns, so that a task seldom catches up with the one before it.
  int64_t next() {
    const int64_t turn = take_turn(taken_), each = plan_.row_blocks;
    if (turn >= plan_.tasks) return -1;
    const int64_t first = turn / (wave_ * each) * wave_, heads = smaller(wave_, plan_.tasks / each - first);
    const int64_t place = turn - first * each;
    return (first + place % heads) * each + place / heads;
  }

  bool is_first_of_head(int64_t task) const { return task % plan_.row_blocks == 0; }

  // Calls `add`, which may add to the gradients of keys before `end`. The task is then done with all of those.
  template <class Add>
  void in_turn(int64_t task, int64_t end, Add add) {
    if (across_heads_ ? task > 0 : !is_first_of_head(task)) wait_until(passed_[task - 1].keys, end);
    add();
    __atomic_store_n(&passed_[task].keys, end, __ATOMIC_RELEASE);
  }

 private:
  struct alignas(64) Passed {
    int64_t keys;
  };

  const Plan& plan_;
  const bool across_heads_;
  const int64_t wave_;
  Passed* const passed_;
  alignas(64) int64_t taken_ = 0;
};

}  // namespace tiles
}  // namespace
}  // namespace kc
