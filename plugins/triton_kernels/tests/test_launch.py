"""Launching, with a stand-in for Triton's kernel and for torch's record of the current device."""

from contextlib import contextmanager
from itertools import product
from types import SimpleNamespace

import pytest
import torch
from gpu_check import cards
from hypothesis import given, settings
from hypothesis import strategies as st
from kernel_core_triton._launch import launch
from kernel_core_triton._layout import as_rows

import kernel_core as kc

TARGET = cards.target_for("sm_90")


@pytest.fixture
def current(monkeypatch):
    devices = [0]

    @contextmanager
    def switched(device):
        devices.append(device.index)
        try:
            yield
        finally:
            devices.pop()

    monkeypatch.setattr(torch.cuda, "current_device", lambda: devices[-1])
    monkeypatch.setattr(torch.cuda, "device", switched)
    return devices


def on(index):
    return SimpleNamespace(is_cuda=True, device=torch.device("cuda", index))


def failing(error):
    def run(*args, **options):
        raise error

    return SimpleNamespace(run=run)


@pytest.mark.parametrize("index", [0, 1])
def test_a_kernel_runs_with_its_tensors_device_current(current, index):
    seen = []
    launch(SimpleNamespace(run=lambda *args, grid, warmup: seen.append((current[-1], grid))), TARGET, 70_000, on(index))
    assert seen == [(index, (70_000,))]
    assert current == [0]


def test_nothing_is_launched_for_no_programs():
    launch(failing(AssertionError()), TARGET, 0, torch.empty(0))


def test_a_grid_beyond_the_vendors_limit_is_refused():
    amd = cards.target_for("gfx942")
    assert amd.tuning.most_programs * amd.tuning.row_warps * amd.tuning.warp_size < 2**32
    with pytest.raises(kc.KernelUnavailable, match="more programs than one launch"):
        launch(None, amd, 2**24, torch.empty(1))


def test_a_failed_build_names_its_cause_and_restores_the_device(current):
    with pytest.raises(kc.KernelUnavailable, match=r"sm_90 \(ValueError: too many registers\)"):
        launch(failing(ValueError("at line 3:\ntoo many registers")), TARGET, 1, on(1))
    assert current == [0]


@pytest.mark.parametrize(
    "error",
    [
        RuntimeError("Triton Error [CUDA]: device-side assert triggered"),
        RuntimeError("Triton Error [CUDA]: an illegal memory access was encountered"),
        RuntimeError("Triton Error [CUDA]: operation failed due to a previous error during capture"),
        RuntimeError("Triton Error [HIP]:  Code: 2, Messsage: out of memory"),
        torch.AcceleratorError("CUDA error: unspecified launch failure"),
    ],
)
def test_the_devices_own_error_reaches_the_caller_and_is_no_failed_build(current, error):
    with pytest.raises(RuntimeError) as raised:
        launch(failing(error), TARGET, 1, on(0))
    assert raised.value is error


def test_a_binary_that_the_driver_rejects_is_a_failed_build(current):
    with pytest.raises(kc.KernelUnavailable, match="image is invalid"):
        launch(failing(RuntimeError("Triton Error [CUDA]: device kernel image is invalid")), TARGET, 1, on(0))


@settings(derandomize=True, database=None, deadline=None)
@given(st.data(), st.lists(st.integers(1, 3), min_size=1, max_size=5))
def test_merged_rows_lie_where_the_tensors_rows_do(data, shape):
    strides = data.draw(st.lists(st.sampled_from([0, 1, 2, 3, 4, 6, 9]), min_size=len(shape), max_size=len(shape)))
    tensors = [torch.empty(200).as_strided(shape, strides), torch.empty(shape)]
    sizes, *merged, absent = as_rows(*tensors, None)
    assert absent is None
    for tensor, found in zip(tensors, merged, strict=True):
        assert found[-1] == tensor.stride(-1)
        for row, index in enumerate(product(*map(range, shape[:-1]))):
            offset, rest = 0, row
            for size, stride in zip(sizes[:0:-1], found[-2:0:-1], strict=True):
                offset, rest = offset + rest % size * stride, rest // size
            assert offset + rest * found[0] == sum(map(int.__mul__, index, tensor.stride()))


def test_contiguous_rows_need_no_division():
    assert as_rows(torch.empty(2, 1, 3, 4, 8)) == ((0,), (8, 1))
