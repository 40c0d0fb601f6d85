"""A program that was recorded at some sizes is right at all others that its guards admit."""

import torch
import torch.nn.functional as F
from hypothesis import given, settings
from hypothesis import strategies as st
from torch.testing import assert_close

# Each takes a tensor of three dimensions to another.
STEPS = {
    "transpose": lambda x: x.transpose(0, 1),
    "roll dimensions": lambda x: x.permute(2, 0, 1),
    "merge": lambda x: x.flatten(0, 1)[None],
    "merge by reshape": lambda x: x.reshape(x.shape[0], 1, -1),
    "swap by reshape": lambda x: x.reshape(x.size(1), x.size(0), x.size(2)),
    "contiguous": lambda x: x.contiguous().view(x.shape),
    "head": lambda x: x[:, :3],
    "tail": lambda x: x[:, -3:],
    "every other": lambda x: x[..., ::2],
    "half": lambda x: x[:, : (x.shape[1] + 1) // 2],
    "select": lambda x: x[-1].unsqueeze(1),
    "expand": lambda x: x[:1].expand(3, -1, -1),
    "chunk": lambda x: x.chunk(2, 1)[-1],
    "unbind": lambda x: torch.stack(x.unbind(0)[::-1], 2),
    "join": lambda x: torch.cat((x, -x[:, :1]), 1),
    "mean": lambda x: x - x.mean(1, keepdim=True),
    "softmax": lambda x: x.softmax(0),
    "gram": lambda x: x @ x.mT / 10,
    "times a size": lambda x: x * x.shape[1],
    "over a root": lambda x: x / x.shape[0] ** 0.5,
    "branch": lambda x: -x if x.shape[1] > x.shape[0] else x,
    "parity": lambda x: x + 1 if x.numel() % 2 else x,
    "loop": lambda x: sum(x[:, index : index + 1] for index in range(x.shape[1])),
    "positions": lambda x: x + torch.arange(x.shape[2]),
    "unknown": lambda x: x.cumsum(1).flip(0),
    "pad": lambda x: F.pad(x, (0, 0, 1, 0)),
    "pad to four": lambda x: F.pad(x, (0, -x.shape[2] % 4)),
    "in place": lambda x: (x * 2).add_(1),
    "write to a part": lambda x: [y := x.clone(), y[:, 0].zero_()][0],
    "norm": lambda x: x * torch.rsqrt(x.pow(2).mean(-1, keepdim=True) + 0.1),
    "layer norm": lambda x: F.layer_norm(x, x.shape[-1:], eps=0.1),
    "gate": lambda x: F.silu(x) * x.flip(2),
    "attend": lambda x: F.scaled_dot_product_attention(x[None, :, :2], x[None], x[None], is_causal=True)[0],
}
SHAPES = st.tuples(*[st.integers(1, 6)] * 3)


@settings(max_examples=300)
@given(
    st.lists(st.sampled_from(sorted(STEPS)), min_size=1, max_size=5),
    st.lists(SHAPES, min_size=2, max_size=5),
    st.booleans(),
)
def test_any_chain_of_calls_gives_the_same_at_any_sizes(twins, names, shapes, strided):
    def code(m, x):
        for name in names:
            x = STEPS[name](x)
        return x, x.shape[1] * 2

    stock, model = twins(code)
    for index, shape in enumerate(shapes):
        x = torch.randn(shape[::-1]).permute(2, 1, 0) if strided and index % 2 else torch.randn(shape)
        assert_close(model(x), stock(x), rtol=1e-3, atol=1e-3)
    assert "as written" not in model.status()
