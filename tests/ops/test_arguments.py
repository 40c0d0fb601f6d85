import inspect

import pytest
import torch
from torch import ones

import kernel_core as kc
from kernel_core._ops.op import OPS

X, Q, I8 = ones(2, 8), ones(1, 4, 3, 8), ones(8, 8, dtype=torch.int8)
NEW = ones(1, 1, 3, 8)
GOOD = {
    "rms_norm": dict(x=X),
    "add_rms_norm": dict(x=X, residual=X),
    "layer_norm": dict(x=X),
    "softmax": dict(x=X),
    "gated_activation": dict(gate=X, up=X),
    "rope": dict(x=X, cos=ones(4), sin=ones(4)),
    "attention": dict(q=Q, k=Q, v=Q),
    "linear": dict(x=X, weight=X),
    "cross_entropy": dict(logits=X, target=torch.arange(2)),
    "linear_cross_entropy": dict(x=X, weight=ones(3, 8), target=torch.arange(2)),
    "quantized_matmul": dict(a=X, b=I8),
    "quantized_linear": dict(x=X, weight=kc.quantize(X)),
    "experts": dict(x=X, gate_up=ones(3, 4, 8), down=ones(3, 8, 2), indices=ones(2, 1).long(), weights=ones(2, 1)),
    "attention_block": dict(
        x=Q[:, 0],
        norm_weight=ones(8),
        **{f"{name}_weight": ones(8, 8) for name in "qkvo"},
        cos=ones(1, 3, 4),
        sin=ones(1, 3, 4),
        keys=ones(1, 1, 5, 8),
        values=ones(1, 1, 5, 8),
    ),
    "mlp_block": dict(x=X, norm_weight=ones(8), gate_weight=X, up_weight=kc.quantize(X), down_weight=X.T),
    "cached_attention": dict(q=ones(1, 2, 3, 8), k=NEW, v=NEW, keys=ones(1, 1, 5, 8), values=ones(1, 1, 5, 8)),
    "feed_forward": dict(x=X, up_weight=X, down_weight=X.T),
    "norm_linear": dict(x=X, weight=X),
    "norm_qkv": dict(x=X, q_weight=X, k_weight=kc.quantize(X), v_weight=X),
    "linear_add": dict(x=X, weight=ones(8, 8), residual=X),
    "low_rank_add": dict(x=X, down_weight=X, up_weight=X.T, residual=X),
}
BAD = {
    "rms_norm": dict(x=[ones(())], weight=[ones(7), ones(1, 8)], eps=[-1, float("nan"), "1", True, 10**400]),
    "add_rms_norm": dict(residual=[ones(8)], weight=[ones(1)], offset=[None, ones(())]),
    "layer_norm": dict(weight=[ones(7)], bias=[ones(2, 8), I8[0]]),
    "softmax": dict(dim=[2, -3, None, 2**70]),
    "gated_activation": dict(up=[ones(8)], activation=["relu", torch.relu]),
    "rope": dict(cos=[ones(5), ones(())], sin=[ones(2, 4)], interleaved=[1]),
    "attention": dict(
        q=[X],
        k=[Q.half(), Q[..., :4]],
        v=[Q[:, :2], Q[:, :, :2]],
        mask=[ones(2, 3), ones(3, 3).long()],
        window=[0, 2.0],
        softcap=[0, float("inf")],
    ),
    "linear": dict(weight=[ones(8), ones(8, 2), kc.quantize(X)], bias=[ones(8)]),
    "cross_entropy": dict(
        logits=[Q], target=[ones(2), torch.arange(3), torch.tensor([0, 8]), torch.tensor([-1, 0])], reduction=["max"]
    ),
    "linear_cross_entropy": dict(
        x=[Q],
        weight=[ones(8), ones(3, 7), kc.quantize(ones(3, 7))],
        target=[ones(2), torch.arange(3), torch.tensor([0, 3]), torch.tensor([-1, 0])],
        bias=[ones(2)],
        reduction=["max"],
        softcap=[0.0, -1.0, float("inf")],
    ),
    "quantized_matmul": dict(a=[ones(8), X.byte()], b=[I8.float(), I8[:7]], a_scale=[ones(2), 0.5], b_zero=[ones(3)]),
    "quantized_linear": dict(weight=[X, kc.quantize(X.T)], bias=[ones(3)]),
    "experts": dict(
        x=[Q],
        gate_up=[ones(12, 8), ones(2, 4, 8), ones(3, 5, 8), ones(3, 4, 7), kc.quantize(ones(8, 8))],
        down=[ones(24, 2), ones(3, 7, 2), kc.quantize(ones(25, 2))],
        indices=[ones(2, 1), ones(2).long(), ones(3, 1).long(), torch.tensor([[0], [3]]), torch.tensor([[-1], [0]])],
        weights=[ones(2, 2), ones(2, 1).long()],
        activation=["relu"],
    ),
    "attention_block": dict(
        x=[X],
        norm_weight=[ones(7)],
        q_weight=[ones(12, 8), ones(0, 8), ones(8, 7), ones(8), I8],
        k_weight=[kc.quantize(X)],
        o_weight=[X],
        cos=[ones(3, 4), ones(2, 3, 4), ones(1, 2, 4), ones(1, 3, 5)],
        sin=[ones(1, 3, 2)],
        keys=[ones(1, 1, 2, 8), ones(2, 1, 5, 8), ones(1, 0, 5, 8), ones(1, 1, 5, 8).half()],
        values=[ones(1, 1, 4, 8)],
        mask=[ones(3, 4)],
        v_bias=[ones(7)],
        k_norm=[ones(4)],
        eps=[-1],
        window=[0],
    ),
    "mlp_block": dict(gate_weight=[ones(8), X.T], up_weight=[X.T], down_weight=[X], eps=[-1], activation=["relu"]),
    "cached_attention": dict(
        k=[ones(1, 1, 2, 8), NEW.half()],
        keys=[ones(1, 1, 2, 8)],
        values=[ones(1, 1, 4, 8)],
        sin=[ones(1, 3, 4)],
        mask=[ones(4)],
        q_norm=[ones(4)],
        softcap=[0.0],
    ),
    "norm_linear": dict(
        weight=[X.T], bias=[ones(7)], norm=["batch"], norm_weight=[ones(7)], norm_bias=[ones(8)], gate_weight=[X]
    ),
    "feed_forward": dict(
        up_weight=[X.T], down_weight=[X], down_bias=[ones(7)], norm_bias=[ones(7)], last_norm_weight=[ones(8)], eps=[-1]
    ),
    "norm_qkv": dict(k_weight=[X.T], v_bias=[ones(7)], eps=[-1]),
    "linear_add": dict(weight=[X.T], residual=[ones(8), X.half()]),
    "low_rank_add": dict(down_weight=[X.T, kc.quantize(X)], up_weight=[X], residual=[ones(8)]),
}


@pytest.mark.parametrize("op", kc.ops.__all__)
def test_a_bad_argument_is_named_whatever_the_backend(add_backend, op):
    add_backend("acme", kc.Kernel(op, lambda **arguments: "ran"))
    first = next(iter(GOOD[op]))
    wrong_kinds = [(name, value) for name in GOOD[op] for value in ([1.0], "x", None)]
    broken = [(name, value) for name, values in BAD[op].items() for value in values]
    assert kc.get_kernel(op)(**GOOD[op]) == "ran"
    for name, value in [*wrong_kinds, (first, GOOD[op][first].int()), *broken]:
        for backend in ("acme", "cpu_ref"):
            with pytest.raises(kc.ArgumentError, match=f"^{op}: argument '{name}': got .*, expected "):
                kc.get_kernel(op, backend)(**GOOD[op] | {name: value})


def test_arguments_that_are_wrong_only_together():
    with pytest.raises(kc.ArgumentError, match="a divisor of the 4 heads"):
        kc.ops.attention(Q, Q[:, :3], Q[:, :3])
    with pytest.raises(kc.ArgumentError, match="broadcasts"):
        kc.ops.rope(X, ones(3, 4), ones(3, 4))


@pytest.mark.parametrize("rows", [2, 200])
def test_targets_are_checked_on_cached_calls_too(rows):
    logits, target = ones(rows, 8), torch.full([rows], -100)
    kc.ops.cross_entropy(logits, target)
    target[-1] = 8
    with pytest.raises(kc.ArgumentError, match="8, which is out of range"):
        kc.ops.cross_entropy(logits, target)


def test_the_documented_signatures_are_the_contracts():
    def described(fn):
        return [(each.name, each.kind, each.default) for each in inspect.signature(fn).parameters.values()]

    assert sorted(name for name in OPS if "::" not in name) == kc.ops.__all__
    options = [(name, inspect.Parameter.KEYWORD_ONLY, None) for name in ("backend", "device_type")]
    for name in kc.ops.__all__:
        assert described(getattr(kc.ops, name)) == described(OPS[name].declaration)[:-1] + options
        assert getattr(kc.ops, name).__doc__
