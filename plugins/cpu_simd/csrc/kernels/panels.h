// For elementwise kernels, rows are cut into panels, so that threads can share a long row and copies of it stay small.
#pragma once

#include "kernels/rows.h"

namespace kc {
namespace {

// `count` columns from `first`, of rows [begin, end).
struct Panel {
  int64_t first, count, begin, end;

  // These columns of all the view's rows.
  View of(const View& view, Arena& scratch) const {
    int64_t* shape = take<int64_t>(scratch, view.rank);
    for (int d = 0; d < view.rank; ++d) shape[d] = d == view.rank - 1 ? count : view.shape[d];
    View panel = view;
    panel.data += first * column_stride(view);
    panel.numel = view.numel / width(view) * count;
    panel.shape = shape;
    return panel;
  }
};

// Calls body(panel, scratch), from every thread, on panels that cover a non-empty view.
template <class Body>
void for_each_panel(const View& view, double work, const Body& body) {
  constexpr int64_t kWidest = 4096;
  const int64_t columns = width(view), rows = view.numel / columns, panels = ceil_div(columns, kWidest);
  const int64_t panel_width = ceil_div(ceil_div(columns, panels), 32) * 32;  // equal panels balance the threads
  parallel_for(panels * rows, work, [&](int64_t task, int64_t end, Arena&) {
    while (task < end) {
      Arena scratch;
      const int64_t first = task / rows * panel_width, row = task % rows, taken = smaller(rows - row, end - task);
      body(Panel{first, smaller(panel_width, columns - first), row, row + taken}, scratch);
      task += taken;
    }
  });
}

}  // namespace
}  // namespace kc
