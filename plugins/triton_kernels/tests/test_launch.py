"""Building and launching, with stand-ins for Triton's kernel and for torch's record of the current device."""

from contextlib import contextmanager
from functools import partial
from itertools import product
from subprocess import CalledProcessError
from types import SimpleNamespace

import pytest
import torch
from gpu_check import cards
from hypothesis import given, settings
from hypothesis import strategies as st
from kernel_core_triton import _launch, _plan
from kernel_core_triton._buffers import layouts_of
from kernel_core_triton._draft import Draft
from kernel_core_triton._launch import Launch
from kernel_core_triton._layout import as_rows

import kernel_core as kc

TARGET = cards.target_for("sm_90")
NO_PARAMETERS = SimpleNamespace(params=[])


@pytest.fixture
def current(monkeypatch):
    devices = [0]

    @contextmanager
    def switched(device):
        devices.append(device if isinstance(device, int) else device.index)
        try:
            yield
        finally:
            devices.pop()

    monkeypatch.setattr(torch.cuda, "device", switched)
    monkeypatch.setattr(_plan, "current_device_and_stream", lambda: (lambda: devices[-1], lambda index: 70 + index))
    return devices


def build(error, index=0):
    def run(*args, **options):
        raise error

    Launch(SimpleNamespace(run=run), 1, (), {}).binary(torch.device("cuda", index), "sm_90")


@pytest.mark.parametrize("index", [0, 1])
def test_a_binary_is_built_and_run_with_its_tensors_device_current_and_on_its_stream(current, index):
    seen, x = [], torch.empty(3)
    binary = SimpleNamespace(run=lambda *args: seen.append((current[-1], args)), function="f", packed_metadata="m")
    kernel = SimpleNamespace(params=[], run=lambda *args, **options: seen.append(current[-1]) or binary)
    draft, device = Draft(TARGET), torch.device("cuda", index)
    draft.launch(kernel, 70_000, 5, layouts_of(dict(x=x))["x"], (2, 3))
    _plan.plan_for(draft, [draft.launches[0].binary(device, "sm_90")], device, ["x"])(x)
    assert seen == [index, (index, (70_000, 1, 1, 70 + index, "f", "m", None, None, None, 5, x.data_ptr(), (2, 3)))]
    assert current == [0]


def test_buffers_that_only_kernels_see_lie_apart_in_one_allocation(current):
    seen, draft = [], Draft(TARGET)
    first, draft.result, second = draft.new((65,)), draft.new((3,)), draft.new((1,), torch.float16)
    draft.launch(NO_PARAMETERS, 1, first, second, draft.result)
    binary = SimpleNamespace(run=lambda *args: seen.extend(args[9:]), function=0, packed_metadata=0)
    out = _plan.plan_for(draft, [binary], torch.device("cpu"), [])()
    assert (seen[1] - seen[0], seen[2]) == (512, out.data_ptr())


def test_a_signature_is_planned_once_and_every_difference_in_layout_anew():
    planned = []
    call = _plan.by_signature(lambda args, kwargs: (planned.append(args) or (lambda x, eps: x), True), {})
    memory = torch.zeros(64)
    x = memory[:16].view(4, 4)
    others = [x.T, x[:3], x.half(), memory[1:17].view(4, 4), x.clone().requires_grad_()]
    for each in (x, x.clone(), *others, *others):
        assert call(each, 0.5) is each
    call(x, 0.25)
    assert len(planned) == len(others) + 2


def test_plans_are_bounded():
    plans = {}
    call = _plan.by_signature(lambda args, kwargs: (lambda x: None, True), plans)
    for length in range(1, 3000):
        call(torch.empty(length))
    assert 0 < len(plans) <= 1024


def test_nothing_is_launched_for_no_programs():
    draft = Draft(TARGET)
    draft.launch(NO_PARAMETERS, 0)
    assert not draft.launches


def test_a_grid_beyond_the_vendors_limit_is_refused():
    amd = cards.target_for("gfx942")
    assert amd.tuning.most_programs * amd.tuning.row_warps * amd.tuning.warp_size < 2**32
    with pytest.raises(kc.KernelUnavailable, match="more programs than one launch"):
        Draft(amd).launch(NO_PARAMETERS, 2**24)


def test_a_failed_build_names_its_cause_and_restores_the_device(current):
    quoting = type("CompilationError", (Exception,), dict(src="def kernel"))("at 3:0:\ndef kernel\ntoo many registers")
    with pytest.raises(kc.KernelUnavailable, match=r"sm_90 \(CompilationError: too many registers\)"):
        build(quoting, 1)
    assert current == [0]


def test_a_missing_driver_library_or_python_header_is_named(current, monkeypatch, tmp_path):
    with pytest.raises(kc.KernelUnavailable, match=r"libcuda\.so cannot found"):
        build(AssertionError("libcuda.so cannot found!\nPlease make sure GPU is set up"))
    failed = partial(build, CalledProcessError(1, ["cc", "cuda_utils.c"]))
    with pytest.raises(kc.KernelUnavailable, match="non-zero exit status"):
        failed()
    monkeypatch.setattr(_launch.sysconfig, "get_path", lambda name: str(tmp_path))
    with pytest.raises(kc.KernelUnavailable, match=r"needs Python\.h"):
        failed()


@pytest.mark.parametrize(
    "error",
    [
        RuntimeError("Triton Error [CUDA]: device-side assert triggered"),
        RuntimeError("Triton Error [CUDA]: an illegal memory access was encountered"),
        RuntimeError("Triton Error [CUDA]: operation failed due to a previous error during capture"),
        RuntimeError("Triton Error [CUDA]: uncorrectable ECC error encountered"),
        RuntimeError("Triton Error [CUDA]: invalid device context"),
        RuntimeError("Triton Error [CUDA]: context is destroyed"),
        RuntimeError("Triton Error [HIP]:  Code: 2, Messsage: out of memory"),
        torch.AcceleratorError("CUDA error: unspecified launch failure"),
    ],
)
def test_the_devices_own_error_reaches_the_caller_and_is_no_failed_build(current, error):
    with pytest.raises(RuntimeError) as raised:
        build(error)
    assert raised.value is error


@pytest.mark.parametrize("words", ["device kernel image is invalid", "no kernel image is available for execution"])
def test_a_binary_that_the_driver_rejects_is_a_failed_build(current, words):
    with pytest.raises(kc.KernelUnavailable, match=words):
        build(RuntimeError(f"Triton Error [CUDA]: {words}"))


@settings(derandomize=True, database=None, deadline=None)
@given(st.data(), st.lists(st.integers(1, 3), min_size=1, max_size=5))
def test_merged_rows_lie_where_the_tensors_rows_do(data, shape):
    strides = data.draw(st.lists(st.sampled_from([0, 1, 2, 3, 4, 6, 9]), min_size=len(shape), max_size=len(shape)))
    tensors = dict(x=torch.empty(200).as_strided(shape, strides), out=torch.empty(shape))
    sizes, *merged, absent = as_rows(*layouts_of(tensors).values(), None)
    assert absent is None
    for tensor, found in zip(tensors.values(), merged, strict=True):
        assert found[-1] == tensor.stride(-1) or shape[-1] == 1
        for row, index in enumerate(product(*map(range, shape[:-1]))):
            offset, rest = 0, row
            for size, stride in zip(sizes[:0:-1], found[-2:0:-1], strict=True):
                offset, rest = offset + rest % size * stride, rest // size
            assert offset + rest * found[0] == sum(map(int.__mul__, index, tensor.stride()))


def test_contiguous_rows_need_no_division():
    assert as_rows(layouts_of(dict(x=torch.empty(2, 1, 3, 4, 8)))["x"]) == ((0,), (8, 1))


def test_a_binary_whose_loading_broke_off_is_loaded_again(current):
    errors = [RuntimeError("Triton Error [CUDA]: out of memory")]

    def load():
        if errors:
            raise errors.pop()
        binary.function = 7

    binary = SimpleNamespace(run=print, function=None, _init_handles=load)
    launch = Launch(SimpleNamespace(run=lambda *args, **options: binary), 1, (), {})
    with pytest.raises(RuntimeError, match="out of memory"):
        launch.binary(torch.device("cpu"), "sm_90")
    assert launch.binary(torch.device("cpu"), "sm_90").function == 7
