import pytest
import torch

import kernel_core as kc


def _small_call(op, dtype):
    generator = torch.Generator().manual_seed(0)

    def t(*shape):
        return torch.randn(shape, generator=generator).to(dtype)

    int8 = torch.randint(-9, 9, (8, 5), generator=generator, dtype=torch.int8)
    return {
        "rms_norm": dict(x=t(8, 3).T, weight=t(8), offset=1.0),
        "add_rms_norm": dict(x=t(8, 3).T, residual=t(3, 8), weight=t(8)),
        "layer_norm": dict(x=t(8, 3).T, weight=t(8), bias=t(8)),
        "softmax": dict(x=t(8, 3).T),
        "gated_activation": dict(gate=t(8, 3).T, up=t(3, 8), activation="gelu"),
        "rope": dict(x=t(8, 3).T, cos=t(3, 2), sin=t(3, 2)),
        "attention": dict(q=t(1, 3, 4, 4).transpose(1, 2), k=t(1, 2, 5, 4), v=t(1, 2, 5, 4), causal=True),
        "linear": dict(x=t(8, 3).T, weight=t(5, 8), bias=t(5)),
        "cross_entropy": dict(logits=t(8, 3).T, target=torch.tensor([1, -100, 7])),
        "linear_cross_entropy": dict(x=t(8, 3).T, weight=t(5, 8), target=torch.tensor([1, -100, 4]), bias=t(5)),
        "quantized_matmul": dict(a=t(8, 3).T, b=int8, b_scale=t(1, 5)),
        "quantized_linear": dict(x=t(8, 3).T, weight=kc.quantize(t(5, 8), bits=4), bias=t(5)),
        "experts": dict(
            x=t(8, 3).T,
            gate_up=t(3, 4, 8) / 3,
            down=kc.quantize(t(24, 2)),
            indices=torch.tensor([[0, 2], [2, 1], [2, 0]]),
            weights=t(3, 2),
        ),
        "attention_block": dict(
            x=t(1, 8, 3).mT,
            norm_weight=t(8),
            q_weight=t(8, 8) / 3,
            k_weight=t(4, 8) / 3,
            v_weight=kc.quantize(t(4, 8) / 3),
            o_weight=t(8, 8) / 3,
            cos=t(1, 3, 2),
            sin=t(1, 3, 2),
            keys=t(1, 1, 5, 4),
            values=t(1, 1, 5, 4),
        ),
        "mlp_block": dict(
            x=t(8, 3).T, norm_weight=t(8), gate_weight=t(5, 8), up_weight=kc.quantize(t(5, 8)), down_weight=t(8, 5) / 9
        ),
        "cached_attention": dict(
            q=t(1, 3, 2, 4).transpose(1, 2),
            k=t(1, 1, 3, 4),
            v=t(1, 1, 3, 4),
            keys=t(1, 1, 5, 4),
            values=t(1, 1, 5, 4),
            cos=t(1, 3, 2),
            sin=t(1, 3, 2),
            q_norm=t(4),
            causal=True,
        ),
        "norm_linear": dict(x=t(8, 3).T, weight=t(5, 8), norm="layer", norm_weight=t(8), activation="gelu"),
        "norm_qkv": dict(
            x=t(8, 3).T, q_weight=t(4, 8), k_weight=kc.quantize(t(4, 8)), v_weight=t(4, 8), norm_weight=t(8)
        ),
        "feed_forward": dict(
            x=t(8, 3).T, up_weight=t(5, 8), down_weight=t(8, 5), post_norm=True, last_norm_weight=t(8)
        ),
        "linear_add": dict(x=t(8, 3).T, weight=t(5, 8), residual=t(3, 5)),
        "low_rank_add": dict(x=t(8, 3).T, down_weight=t(2, 8), up_weight=t(5, 2), residual=t(3, 5), scale=0.5),
    }[op]


@pytest.fixture(params=sorted(kc.ops.__all__))
def op(request):
    return request.param


@pytest.fixture
def small_call(op):
    """Gives `(fn, tensors, arguments)`: the op as a function of its floating tensors, the first one transposed."""

    def make(dtype=torch.float32, requires_grad=False):
        arguments = _small_call(op, dtype)
        names = [name for name, v in arguments.items() if isinstance(v, torch.Tensor) and v.is_floating_point()]
        caches = [name for name in ("keys", "values") if name in names]
        names = [name for name in names if name not in caches]
        call = getattr(kc.ops, op)

        def fn(*tensors):
            given = {**arguments, **dict(zip(names, tensors, strict=False))}
            # A cache is written to, so each call gets its own, made from x to be of the same kind under a transform.
            given |= {name: given[name].to(given[names[0]].dtype) + 0 * given[names[0]].sum() for name in caches}
            if op in ("cached_attention", "linear_add", "low_rank_add"):  # these must have the first one's dtype
                given |= {name: given[name].to(given[names[0]].dtype) for name in given.keys() & {"k", "v", "residual"}}
            result = call(**given)
            return sum(result[1:], result[0]) if isinstance(result, tuple) else result

        return fn, tuple(arguments[name].requires_grad_(requires_grad) for name in names), arguments

    return make


@pytest.fixture
def trap(op):
    """A first-ranked kernel that no traced, transformed or differentiated call may reach."""

    def reads_raw_memory(**arguments):
        raise AssertionError("a kernel that reads raw memory was reached")

    return kc.use(kernels=[kc.Kernel(op, reads_raw_memory)])
