// Attention in two passes over blocks of keys: all of a row's scores and their peak, then its weights and values.
//
// A row's bits depend only on its query and on the keys and values that it sees, in their order. A score is one chain
// over the features. Weights, and weights times values, are chains over the keys, which a weight of zero leaves as they
// are, and which start afresh after each kRun other weights. So blocks, panels and tasks may be cut anywhere.
//
// The query heads that share a key head are rows of one problem, so a key is read once for all of them. Many rows are
// scored a panel at a time against float32 copies of the keys; a few are scored against the keys in place.
//
// The backward pass is compiled here too, since it has the same inner loops.
#include "kernels/attention/backward.h"
#include "kernels/attention/mixer.h"
#include "kernels/attention/order.h"
#include "kernels/attention/scorer.h"

namespace kc {
namespace {
namespace tiles {

// Reading a key head costs about as much as scoring it for two rows.
double work_of(const Plan& plan) {
  return plan.q.shape[0] * plan.k.shape[1] * (plan.rows + 2.) * (plan.widest() + 8) * (plan.dim + plan.width) / 4;
}

// For a few long tasks that do not come out even among the threads. The odd ones are split: threads take their first
// passes, then the whole tasks, then their second passes. For many threads, passes are cut by keys and by columns.
void attend_in_passes(const Plan& plan, int threads, double work, Arena& scratch) {
  const int64_t split = plan.tasks % threads, whole = plan.tasks - split;
  const int64_t columns = plan.v.shape[3], slices = ceil_div(columns, kSlice);
  const int64_t wanted = ceil_div(threads, whole ? 2 * split : split);
  const int64_t key_parts = smaller(wanted, plan.blocks), column_parts = smaller(wanted, slices);
  const int64_t first_whole = split * key_parts, first_mixed = first_whole + whole;
  const Tiles shared(plan, plan.rows, split, scratch);
  int64_t taken = 0, *scored = take<int64_t>(scratch, split);
  __builtin_memset(scored, 0, split * sizeof *scored);
  parallel_for(threads, work, [&](int64_t, int64_t, Arena& own) {
    // Whatever can fail comes before the first job, since other threads may wait for that.
    const Tiles tiles(plan, plan.rows, whole != 0, own);
    Scorer scorer(plan, plan.rows, own);
    Mixer mixer(plan, plan.rows, own);
    int64_t job;
    while ((job = take_turn(taken)) < first_whole) {
      const int64_t index = job / key_parts;
      const Task task = Task::at(plan, index);
      const Span blocks = part_of(plan.blocks, job % key_parts, key_parts);
      Coming(plan.k, task.keys, task.block(blocks.begin)).fetch();
      scorer.run(task, blocks, shared.of_task(index));
      __atomic_fetch_add(scored + index, 1, __ATOMIC_RELEASE);
    }
    for (; job < first_mixed; job = take_turn(taken)) {
      const Task task = Task::at(plan, split + job - first_whole);
      Coming(plan.k, task.keys, task.block(0)).fetch();
      scorer.run(task, {0, plan.blocks}, tiles);
      mixer.run(task, {0, columns}, tiles);
    }
    for (; job < first_mixed + split * column_parts; job = take_turn(taken)) {
      const int64_t index = (job - first_mixed) / column_parts;
      const Span these = part_of(slices, (job - first_mixed) % column_parts, column_parts);
      const Span own_columns = {these.begin * kSlice, smaller(these.end * kSlice, columns)};
      const Task task = Task::at(plan, index);
      Coming(plan.v, task.values, task.block(0)).only(plan.v, own_columns).fetch();
      wait_until(scored[index], key_parts);
      mixer.run(task, own_columns, shared.of_task(index));
    }
  });
}

void attend_in_tasks(const Plan& plan, int threads, double work) {
  // Panels' tasks differ in length, so threads take a few at a time as they go. The others read adjacent keys.
  const bool in_turn = plan.rows >= kPanel;
  const int64_t bite = larger(1, plan.tasks / (16 * threads));
  int64_t taken = 0;
  parallel_for(plan.tasks, work, [&](int64_t begin, int64_t end, Arena& own) {
    const Tiles tiles(plan, plan.rows, 1, own);
    Scorer scorer(plan, plan.rows, own);
    Mixer mixer(plan, plan.rows, own);
    do {
      if (in_turn) end = smaller(plan.tasks, (begin = take_turn(taken) * bite) + bite);
      for (; begin < end; ++begin) {
        const Task task = Task::at(plan, begin), next = Task::at(plan, smaller(begin + 1, end - 1));
        scorer.run(task, {0, plan.blocks}, tiles);
        mixer.run(task, {0, plan.v.shape[3]}, tiles, begin + 1 < end ? &next : nullptr);
      }
    } while (in_turn && end < plan.tasks);
  });
}

}  // namespace tiles
}  // namespace

void KC_TARGET::attend(const Attention& attention, Arena& scratch) {
  using namespace tiles;
  const int64_t* shape = attention.out.shape;
  if (!shape[0] || !shape[1] || !shape[2] || !shape[3]) return;
  const Plan plan(attention);
  const double work = work_of(plan);
  const int threads = threads_for(work);
  const bool is_long = plan.blocks > (plan.rows < kPanel ? 1 : 8) && plan.row_blocks == 1;
  if (is_long && plan.tasks % threads && plan.tasks < 4 * threads)
    attend_in_passes(plan, threads, work, scratch);
  else
    attend_in_tasks(plan, threads, work);
}

void KC_TARGET::attend_backward(const Attention& attention, const AttentionGradients& grads, Arena& scratch) {
  using namespace tiles;
  if (!grads.out.numel || !attention.k.shape[2]) {
    const View* all[] = {&grads.q, &grads.k, &grads.v};
    for (const View* grad : all)
      if (grad->data) __builtin_memset(grad->data, 0, grad->numel * grad->itemsize);
    return;
  }
  const Plan plan(attention);
  const double work = 2.5 * work_of(plan);  // five products for two
  const int threads = threads_for(work);
  Order order(plan, grads.mask.data, threads, scratch);
  parallel_for(smaller(threads, plan.tasks), work, [&](int64_t, int64_t, Arena& own) {
    // Whatever can fail comes before the first task, since other threads may wait for that.
    Backward backward(plan, grads, order, own);
    for (int64_t task; (task = order.next()) >= 0;) backward.run(task);
  });
}

}  // namespace kc
