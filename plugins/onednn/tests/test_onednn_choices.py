"""Which calls the installed backend takes."""

import platform

import kernel_core_onednn
import pytest
import torch
from torch.testing import assert_close

import kernel_core as kc

pytestmark = pytest.mark.skipif(not torch.cpu.get_capabilities().get("avx2"), reason="this CPU lacks AVX2")

F32, BF16, INT8 = torch.float32, torch.bfloat16, torch.int8


def chosen(dtype, rows, shape=(4096, 2048), features=("avx512_bf16", "avx512_vnni"), frozen=True):
    x = kc.TensorSpec((*rows, shape[1]), dtype=dtype)
    weight = kc.TensorSpec(shape[::-1] if dtype == INT8 else shape, dtype=dtype, frozen=frozen)
    cpu = kc.Device("cpu", features=("avx", "avx2", "f16c", "fma3", *features))
    return kc.explain("quantized_matmul" if dtype == INT8 else "linear", x, weight, assume=cpu).chosen


@pytest.mark.parametrize(
    ("dtype", "side", "taken", "left"),
    [(F32, 8192, [17, 20], [1, 16, 21]), (BF16, 2048, [17, 256], [16, 257]), (INT8, 2048, [128, 9999], [127])],
)
def test_it_takes_large_frozen_weights_within_its_rows(dtype, side, taken, left):
    assert {chosen(dtype, [rows], (side, 1024)).backend for rows in taken} == {"onednn"}
    others = [chosen(dtype, [rows]) for rows in left]
    others += [chosen(dtype, taken[:1], shape) for shape in ((side - 1, 1024), (511, 32_768), (32_768, 511))]
    assert {each.backend for each in (*others, chosen(dtype, taken[:1], frozen=False))} == {"cpu_simd"}


def test_rows_are_counted_over_all_leading_dimensions():
    assert [chosen(F32, rows).backend for rows in ([3, 6], [2, 18])] == ["onednn", "cpu_simd"]


def test_bfloat16_and_int8_need_their_instructions():
    assert chosen(INT8, [128], features=["avx_vnni"]).id == "onednn/avx_vnni"
    assert {chosen(dtype, [128], features=["avx512_f"]).backend for dtype in (BF16, INT8)} == {"cpu_simd"}


@pytest.mark.slow
def test_a_weight_is_packed_once_and_a_block_is_unfused_only_for_its_rows(monkeypatch):
    packed, reorder = [], torch.ops.mkldnn._reorder_linear_weight
    monkeypatch.setattr(
        torch.ops.mkldnn, "_reorder_linear_weight", lambda w, rows: packed.append(w.shape) or reorder(w, rows)
    )
    x, gain, up, down = torch.randn(20, 1024), torch.ones(1024), torch.randn(8192, 1024), torch.randn(1024, 8192)
    frozen = [kc.freeze(each / 40) for each in (up, up, down)]
    unfused = {"linear": "onednn", "mlp_block": "parts"}
    for rows, ran in ((17, unfused), (1, {"mlp_block": "cpu_simd"}), (20, unfused)):
        with kc.trace() as trace:
            result = kc.ops.mlp_block(x[:rows], gain, *frozen)
        assert {each.op: each.backend for each in trace.records if each.op in ("linear", "mlp_block")} == ran
    assert_close(result, kc.ops.mlp_block(x, gain, *frozen, backend="cpu_ref"), rtol=1e-4, atol=1e-4)
    assert (packed.count(up.shape), packed.count(down.shape)) == (2, 1)


@pytest.mark.parametrize(
    ("owner", "name", "answer", "reason"),
    [(platform, "machine", "arm64", "this one is arm64"), (torch.backends.mkldnn, "is_available", False, "without")],
)
def test_another_architecture_or_a_torch_without_onednn_gives_a_reason(monkeypatch, owner, name, answer, reason):
    unavailable = kernel_core_onednn.provides_backend().unavailable
    assert unavailable() is None
    monkeypatch.setattr(owner, name, lambda: answer)
    assert reason in unavailable()
