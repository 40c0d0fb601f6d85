"""A program that was recorded at some sizes is right at all others that its guards admit."""

import pytest
import torch
import torch.nn.functional as F
from hypothesis import given, settings
from hypothesis import strategies as st
from torch.testing import assert_close

from kernel_core._programs import replay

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
# Calls that stay as they are, and whose shapes are known all the same.
RULED = {
    "convolution": lambda x: F.conv1d(x.flatten(0, 1)[:, None], torch.ones(2, 1, 3), None, 2, 2, 2),
    "same convolution": lambda x: F.conv2d(x[:, None], torch.ones(1, 1, 3, 3), padding="same")[:, 0],
    "unbatched convolution": lambda x: F.conv2d(x[:1], torch.ones(2, 1, 2, 3), stride=(1, 2), padding=(1, 2)),
    "embedding": lambda x: F.embedding((x[:, :, 0] > 0).long(), torch.eye(2)),
    "gather": lambda x: x.gather(1, torch.zeros_like(x[:, :1], dtype=torch.long)),
    "select by index": lambda x: x.index_select(-1, torch.arange(1, x.shape[2] + 1) - 1),
    "least": lambda x: torch.min(x[:1], x[:, :1]),
    "repeat": lambda x: x[0].repeat(2, x.shape[0], 1),
    "einsum": lambda x: torch.einsum("bij,bkj->kbi", x, x[:1]) / 10,
    "pad twice": lambda x: F.pad(x, (1, 0, 2, 1)),
    "stored statistics": lambda x: F.batch_norm(x[:, :1], torch.ones(1), torch.ones(1)),
    "made": lambda x: x.new_ones(x.shape[1], 1, x.shape[0]) + torch.full((x.shape[1], 1), 2.0),
}
STEPS |= RULED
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


@pytest.mark.parametrize("name", RULED)
def test_one_recording_serves_all_sizes(twins, name, monkeypatch):
    def code(m, x):
        y = RULED[name](x)
        return y.reshape(y.shape[0], -1), tuple(y.shape)

    stock, model = twins(code)
    model(torch.randn(3, 5, 7))
    monkeypatch.setattr(replay, "record", lambda *args: pytest.fail("it was recorded again"))
    for shape in ((4, 6, 8), (9, 7, 5)):
        x = torch.randn(shape)
        assert_close(model(x), stock(x))
    assert model.status() == "replayed as torch calls"


def test_a_batch_norm_that_learns_its_statistics_runs_as_written(twins):
    stock, model = twins(lambda m, x, mean: F.batch_norm(x, mean, torch.ones(4), training=True))
    x, means = torch.randn(3, 4), torch.zeros(2, 4)
    assert_close(model(x, means[0]), stock(x, means[1]))
    assert means[0].any()
    assert torch.equal(*means)
    assert "as written" in model.status()
