from statistics import median

import pytest
import torch

import kernel_core as kc
from kernel_core._cli.notation import parse_call
from kernel_core._cli.workloads import MODEL_CALLS, check_feasible
from kernel_core._ops.op import OPS


def right(x):
    return x.softmax(-1)


def kernels(result):
    return {each["kernel"]: each for each in result.json["results"][0]["kernels"]}


@pytest.fixture
def define():
    """`define_op`, for one test."""
    before = set(OPS)
    yield lambda body, **options: kc.define_op(f"bench::{body.__name__}", **options)(body)
    for name in OPS.keys() - before:
        del OPS[name]


def test_figures_follow_from_the_rounds_and_the_bytes(cli, add_backend):
    add_backend("acme", kc.Kernel("softmax", right))
    threads = torch.get_num_threads()
    result = cli("bench softmax 4x8:bf16 --backend acme --rounds 3 --threads 1 --json")
    assert (result.code, result.err) == (0, "")
    assert list(kernels(result)) == ["acme/right", "cpu_ref/torch"]
    mine, reference = kernels(result).values()
    assert (mine["chosen"], reference["chosen"], reference["reference"]) == (True, False, True)
    assert len(mine["rounds"]) == 3
    assert mine["gb_per_second"] == pytest.approx(2 * 4 * 8 * 2 / median(mine["rounds"]) / 1e9)
    assert mine["speedup"] == pytest.approx(median(reference["rounds"]) / median(mine["rounds"]))
    assert (result.json["cpu"]["threads"], torch.get_num_threads()) == (1, threads)


@pytest.mark.parametrize(
    ("fault", "reason"),
    [
        (lambda x: right(x) * 1.01, "values are wrong"),
        (lambda x: right(x).double(), "its dtype is float64"),
        (lambda x: (right(x), x.zero_())[0], "wrote to its input 'x'"),
        (lambda x: 1 / 0, "raised ZeroDivisionError"),
    ],
)
def test_a_faulty_kernel_fails_untimed_and_harms_no_other(cli, add_backend, fault, reason):
    add_backend("acme", kc.Kernel("softmax", fault, name="faulty", priority=1), kc.Kernel("softmax", right))
    result = cli("bench softmax 4x8 --backend acme --rounds 1 --json")
    assert result.code == 1
    assert [each["status"] for each in kernels(result).values()] == ["failed", "timed", "timed"]
    assert kernels(result)["acme/faulty"]["rounds"] == []
    assert reason in cli("bench softmax 4x8 --backend acme --rounds 1").out.partition("FAILED: ")[2]


def test_a_kernel_that_declines_or_is_unavailable_says_why(cli, add_backend):
    def jit(x):
        raise kc.KernelUnavailable("no compiler")

    add_backend("acme", kc.Kernel("softmax", jit), kc.Kernel("softmax", right, dtypes=[torch.float16]))
    result = cli("bench softmax 4x8 --rounds 1 --json")
    assert result.code == 0
    assert kernels(result)["acme/jit"].items() >= {("reason", "no compiler"), ("chosen", False)}
    assert "float16" in kernels(result)["acme/right"]["reason"]


def test_a_backend_that_was_asked_for_in_vain_says_why(cli, add_backend):
    add_backend("acme")
    assert "has no kernel for softmax" in cli("bench softmax 4x8 --backend acme --rounds 1").out


def test_the_reference_is_timed_in_strict_mode(cli, add_backend):
    add_backend("acme", kc.Kernel("softmax", right, dtypes=[torch.float16]))
    with kc.use(strict=True):
        assert kernels(cli("bench softmax 4x8 --rounds 1 --json"))["cpu_ref/torch"]["status"] == "timed"


@pytest.mark.parametrize(
    "call",
    [
        "cross_entropy 300x3 300:u8",
        "cross_entropy 9x300:f16:grad 9:i8 reduction=none",
        "attention 1x2x3x8 1x1x5x8 1x1x5x8 mask=3x5",
        "rope 2x3x8:bf16 3x4 3x4",
        "add_rms_norm 0x8 0x8",
        "quantized_matmul 4x8 8x3:T a_scale=4x1 b_zero=1x3",
        "quantized_linear 2x40 5x40:int4",
    ],
)
def test_random_inputs_are_valid(cli, call):
    result = cli(f"bench {call} --backend cpu_ref --rounds 1")
    assert (result.code, result.err) == (0, "")
    assert "1.00x" in result.out


@pytest.mark.parametrize("name", kc.ops.__all__)
def test_every_op_has_a_valid_default_call(name):
    assert MODEL_CALLS[name]
    for call in MODEL_CALLS[name].values():
        check_feasible(OPS[name], parse_call(OPS[name], call.split()))


def test_plain_arguments_amend_the_default_call(cli):
    (result,) = cli("bench layer_norm eps=0.5 --dtype f16 --rounds 1 --json").json["results"]
    assert "x=float16[512, 768]" in result["call"]
    assert "eps=0.5" in result["call"]


def test_an_outsiders_op_runs_on_its_largest_sample_or_on_typed_lists(cli, define):
    def joined(parts: list[torch.Tensor], shape: list[int]) -> torch.Tensor:
        return torch.cat(parts).reshape(shape)

    define(joined, samples={"small": ([torch.ones(2)], [2]), "large": ([torch.ones(9)], [3, 3])})
    assert cli("bench bench::joined --rounds 1 --json").json["results"][0]["source"] == "large"
    assert cli("bench bench::joined 4+2 2,3 --rounds 1 --json").json["results"][0]["bytes"] == 48
    mistake = cli("bench bench::joined 4+2 5,5")
    assert mistake.code == 2
    assert "its reference cannot run these arguments" in mistake.err


def test_what_an_op_writes_is_verified(cli, define, add_backend):
    def double(x: torch.Tensor) -> None:
        x.mul_(2)

    define(double, mutates=["x"])
    add_backend("acme", kc.Kernel("bench::double", double), kc.Kernel("bench::double", lambda x: None, name="idle"))
    statuses = {name: each["status"] for name, each in kernels(cli("bench bench::double 8 --rounds 1 --json")).items()}
    assert statuses.items() >= {("acme/double", "timed"), ("acme/idle", "failed"), ("reference/definition", "timed")}
    assert "has no samples" in cli("bench bench::double").err
