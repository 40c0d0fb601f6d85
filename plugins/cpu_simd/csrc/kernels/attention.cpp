#include "kernels/attention.h"

namespace kc {
namespace {

void attention(Call& call) {
  Attention given = read_attention(call);
  const int64_t shape[] = {given.q.shape[0], given.q.shape[1], given.q.shape[2], given.v.shape[3]};
  given.out = call.output(given.q.dtype, 4, shape);
  attend(given, call.scratch);
}

}  // namespace

KC_KERNEL("attention", "q, k, v, mask=None, *, causal=False, scale=None, window=None, softcap=None", attention);

}  // namespace kc
