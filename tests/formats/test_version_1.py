"""Files that the first release wrote. Every later release must pass these tests: never write the samples again."""

import hashlib
from pathlib import Path

import pytest
import torch

import kernel_core as kc

HERE = Path(__file__).parent
PROFILE = HERE / "profile-v1.json"


def test_the_samples_are_the_released_bytes():
    digest = hashlib.sha256(b"".join(each.read_bytes() for each in sorted(HERE.glob("*-v1*"))))
    assert digest.hexdigest() == "1de93ad77f7af3aecc48fed842a2cc556df44e2f6f94e0d83a723673288516f4"


def matrix(bits):
    """Exact in both formats: every group of 16 begins with the largest level."""
    top = 127 if bits == 8 else 7
    outputs, inputs = torch.meshgrid(torch.arange(19), torch.arange(43), indexing="ij")
    levels = torch.where(inputs % 16 == 0, top, (outputs * 31 + inputs * 17) % (2 * top + 1) - top)
    return levels * 2.0 ** -((outputs + inputs // 16) % 5)


@pytest.mark.parametrize("bits", [8, 4])
def test_quantized_weights(bits):
    pickled = torch.load(HERE / "quantized-v1.pt", weights_only=True)[bits]
    for weight in (kc.QuantizedWeight.load(HERE / f"quantized-v1-int{bits}.safetensors"), pickled):
        assert (weight.shape, weight.bits, weight.group_size) == ((19, 43), bits, 16)
        assert torch.equal(weight.dequantize(), matrix(bits))
        torch.testing.assert_close(kc.ops.quantized_linear(torch.eye(43), weight), matrix(bits).T)


@kc.define_op("sample::blend")
def blend(xs: list[torch.Tensor], sizes: list[int], dtype: torch.dtype, gain: float | None = 1.0) -> torch.Tensor:
    return xs[0].to(dtype)


def spec(*shape, **options):
    return kc.TensorSpec(shape, **options)


CALLS = [
    ("rms_norm", dict(x=spec(1, 50, 576), weight=spec(576), eps=1e-5), "a"),
    ("rms_norm", dict(x=spec(1, 50, 576, requires_grad=True), weight=spec(576), eps=1e-5), "b"),
    ("rms_norm", dict(x=spec(1, 65, 576), weight=spec(576), eps=1e-5), None),
    ("rms_norm", dict(x=spec(1, 50, 576), weight=spec(576)), None),
    ("softmax", dict(x=spec(4, 8, strides=(1, 4), dtype=torch.bfloat16), dim=-2), "b"),
    ("softmax", dict(x=spec(4, 8, dtype=torch.bfloat16), dim=-2), None),
    ("gated_activation", dict(gate=spec(0, 8), up=spec(0, 8), activation="gelu"), "a"),
    ("quantized_linear", dict(x=spec(1, 64), weight=kc.QuantizedSpec((48, 64), 4), quantize_input=True), "b"),
    ("quantized_linear", dict(x=spec(1, 64), weight=kc.QuantizedSpec((48, 64), 8), quantize_input=True), None),
    ("attention", dict(q=spec(1, 2, 1, 8), k=spec(1, 2, 3, 8), v=spec(1, 2, 3, 8), window=100), "a"),
    ("attention", dict(q=spec(1, 2, 1, 8), k=spec(1, 2, 9999, 8), v=spec(1, 2, 9999, 8), window=100), "b"),
    ("sample::blend", dict(xs=[spec(), spec(2)], sizes=[], dtype=torch.float16, gain=None), "a"),
]


def test_profile(add_backend):
    def never_run(**arguments):
        raise AssertionError

    ops = {op for op, _, _ in CALLS}
    kernels = [kc.Kernel(op, never_run, name=name, differentiable=True) for op in ops for name in "ab"]
    add_backend("sample", *kernels, device_type="any", priority=1)
    with kc.use(profile=PROFILE, strict=True):
        for op, arguments, expected in CALLS:
            why = kc.explain(op, **arguments)
            assert (why.chosen.name if why.profile else None) == expected, why
        card = kc.Device("cuda", vendor="nvidia", arch="sm_90")
        why = kc.explain("softmax", spec(4, 8), assume=card)
        assert (why.chosen.id, why.profile) == ("sample/b", str(PROFILE))
