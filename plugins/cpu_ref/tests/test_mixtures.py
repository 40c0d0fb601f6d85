import pytest
import torch
import torch.nn.functional as F
from kernel_core_cpu_ref._experts import experts
from torch.fx.experimental.proxy_tensor import make_fx
from torch.testing import assert_close

import kernel_core as kc
from kernel_core.testing import assert_matches


def mixture(rows, dtype=torch.float64, hidden=21, inner=13):
    torch.manual_seed(0)
    x, gate_up, down = torch.randn(rows, hidden), torch.randn(5, 2 * inner, hidden), torch.randn(5, hidden, inner)
    floats = [each.to(dtype) for each in (x, gate_up / hidden**0.5, down / inner**0.5, torch.rand(rows, 2))]
    return [*floats[:3], torch.randint(4, (rows, 2)), floats[3]]


def row_by_row(x, gate_up, down, indices, weights):
    def expert(row, index):
        gate, up = (gate_up[index] @ row).chunk(2)
        return down[index] @ (F.silu(gate) * up)

    rows = zip(x, indices.tolist(), weights, strict=True)
    return torch.stack([sum(w * expert(row, i) for i, w in zip(*choice, strict=True)) for row, *choice in rows])


def traced(x, gate_up, down, indices, weights):
    """Recorded with other choices than it is given."""
    program = make_fx(lambda x, i, w: experts(x, gate_up, down, i, w))(x, indices * 0, weights)
    return program(x, indices, weights)


@pytest.mark.parametrize("fn", [experts, traced])
@pytest.mark.parametrize("rows", [2, 9])
def test_it_is_the_weighted_sum_of_each_rows_experts(fn, rows):
    x, gate_up, down, indices, weights = given = mixture(rows)
    codes = [kc.quantize(each.flatten(0, 1), 4) for each in (gate_up, down)]
    values = [each.dequantize(torch.float64).unflatten(0, (5, -1)) for each in codes]
    assert_close(fn(x, *codes, indices, weights), row_by_row(x, *values, indices, weights))
    gate_up[4] = down[4] = torch.nan  # no row chooses it
    assert_close(fn(*given), row_by_row(*given))


def test_its_gradients_reach_every_floating_argument():
    given = mixture(9)
    learning = [each.requires_grad_() for each in given if each.is_floating_point()]
    assert_close(*(torch.autograd.grad(fn(*given).square().sum(), learning) for fn in (kc.ops.experts, row_by_row)))


@pytest.mark.parametrize("rows", [2, 90])
@pytest.mark.parametrize("wrong", [5, -1])
def test_an_expert_that_does_not_exist_is_refused(rows, wrong):
    given = mixture(rows)
    kc.ops.experts(*given)
    given[3][-1, -1] = wrong
    with pytest.raises(kc.ArgumentError, match=f"{wrong}, which is out of range, expected an expert from 0 to 4"):
        kc.ops.experts(*given)
    for fn in (experts, traced):
        with pytest.raises((IndexError, RuntimeError), match=r"ind(ex|ices)"):
            fn(*given)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float16])
@pytest.mark.parametrize("rounded", [False, True])
def test_the_tolerance_refuses_wrong_mixtures(dtype, rounded):
    x, gate_up, down, indices, weights = mixture(9, dtype, 64, 32)
    stacks = [kc.quantize(each.flatten(0, 1)) for each in (gate_up, down)]
    wrong = [
        experts(x, *stacks, indices, weights.flip(1)),
        experts(x, *stacks, indices[:, :1], weights[:, :1]),
        experts(x, gate_up.roll(32, 1), down, indices, weights),
        experts(x * (torch.arange(64) < 63), *stacks, indices, weights),
        experts(kc.quantize(x, 4).dequantize(dtype), *stacks, indices, weights),
        experts(x, *stacks, indices, weights, "gelu"),
    ]
    if dtype == torch.float32 and not rounded:
        wrong.append(experts(x.half().float(), *stacks, indices, weights))
    assert_matches("experts", experts(x, *stacks, indices, weights), x, *stacks, indices, weights)
    for result in wrong:
        with pytest.raises(AssertionError, match="values are wrong"):
            assert_matches("experts", result, x, *stacks, indices, weights, quantize_input=rounded)
