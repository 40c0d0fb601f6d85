"""What a verdict means, which kernels and ops a check covers, and that its reports can be acted on."""

import ctypes
import json
import re
import textwrap
import warnings
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from torch import Tensor

import kernel_core as kc
from kernel_core._cli import main
from kernel_core._ops.op import OPS
from kernel_core.testing import assert_conforms, check

F32 = [torch.float32]
ONE = "float32: width 7"


def norm(x):
    return (x * x.square().mean(-1, keepdim=True).add(1e-6).rsqrt()).contiguous()


def kernel(fn=norm, op="rms_norm", **limits):
    return kc.Kernel(op, fn, **{"dtypes": F32, **limits})


def by_name(report):
    return {each.kernel.partition("/")[2]: each for each in report.results}


def whole_tiles(call):
    return call["x"].shape[-1] % 8192 == 0 or "the width is not a multiple of 8192"


@pytest.fixture
def define_op():
    before = dict(OPS)
    yield kc.define_op
    for name in OPS.keys() - before.keys():
        del OPS[name]


def test_a_kernel_that_saw_no_values_is_untested_and_no_pass(add_backend):
    def has_no_compiler(x):
        raise kc.KernelUnavailable("no compiler")

    picky = kernel(name="picky", accepts=lambda call: "never on Fridays")
    add_backend("acme", kernel(), picky, kernel(has_no_compiler), kernel(name="tiled", accepts=whole_tiles))
    report = check("acme", quick=True)
    results = by_name(report)
    assert results.pop("norm").status == "passed"
    assert {each.status for each in results.values()} == {"untested"}
    assert "never on Fridays" in results["picky"].reason
    assert "no compiler" in results["has_no_compiler"].reason
    assert results["tiled"].cases
    assert "every case but empty ones" in results["tiled"].reason
    assert not report.ok


def test_a_kernels_own_samples_test_it_and_no_other(add_backend):
    def one_tile(x):
        return norm(x) if x.shape[-1] <= 8192 else torch.cat([norm(each) for each in x.split(8192, -1)], -1)

    limits = dict(accepts=whole_tiles, samples=lambda dtype: [torch.randn(2, n, dtype=dtype) for n in (8192, 16384)])
    add_backend("acme", kernel(**limits), kernel(one_tile, **limits), kernel(name="bare", accepts=whole_tiles))
    results = by_name(check("acme", quick=True))
    assert [each.status for each in results.values()] == ["passed", "failed", "untested"]
    cases = [each.case for each in results["one_tile"].failures]
    assert cases == ["float32: its own sample 2", "float32: its own sample 2, with gaps"]


def test_a_sample_that_breaks_the_contract_is_a_problem_and_no_pass(add_backend):
    add_backend("acme", kernel(samples=[(torch.ones(2, 8), torch.ones(9))]))
    report = check("acme", case="float32: its own sample 1")
    assert not report.ok
    assert "argument 'weight'" in report.problems[0]
    with pytest.raises(kc.ArgumentError, match="samples"):
        kernel(samples=torch.ones(3))


@pytest.mark.parametrize(
    ("backend", "options", "words"),
    [
        (dict(unavailable="no driver"), {}, "unavailable: no driver"),
        (dict(unavailable=lambda: "no card"), {}, "unavailable: no card"),
        (dict(device_type="acme"), {}, "torch cannot use device 'acme'"),
        ({}, dict(ops=["rms_norm", "softmax"], case=ONE), "no kernel for softmax"),
    ],
)
def test_what_could_not_run_is_no_pass(backend, options, words, add_backend):
    add_backend("acme", kernel(), **backend)
    with pytest.raises(AssertionError, match=words):
        assert_conforms("acme", **options)


def test_a_kernel_for_other_hardware_is_skipped_and_alone_is_no_pass(add_backend):
    add_backend("acme", kernel(), kernel(name="future", features=["avx4096"]))
    future = by_name(assert_conforms("acme", case=ONE))["future"]
    assert (future.status, future.cases) == ("skipped", 0)
    assert "avx4096" in future.reason
    assert not check("acme/future").ok


def test_without_the_reference_it_says_once_what_to_install(add_backend, monkeypatch):
    add_backend("acme", kernel())
    monkeypatch.setattr("kernel_core._selection.ranking.references", list)
    (problem,) = check("acme").problems
    assert "cpu-ref" in problem.replace("_", "-")


def test_settings_of_the_caller_hide_no_fault_and_are_kept(add_backend):
    add_backend("acme", kernel(lambda x: norm(x) * 1.001))
    kc.configure(disable=["acme"])
    with kc.use(kernels=[kernel()], only=["cpu_ref"]), torch.inference_mode(), torch.autocast("cpu"):
        for isolate in (True, False):
            assert check("acme", case=ONE, isolate=isolate).results[0].failures[0].kind == "values"
    assert kc.explain("rms_norm", torch.ones(3, 7)).chosen.backend != "acme"


@pytest.mark.parametrize(
    ("backend", "options", "error", "words"),
    [
        ("acne", {}, kc.BackendError, "'acme'"),
        ("acme/nrom", {}, kc.BackendError, "acme/norm"),
        ("acme", dict(ops="rms_nrom"), kc.UnknownOpError, "rms_norm"),
        ("acme", dict(ops=[]), kc.ArgumentError, "ops"),
        ("acme", dict(case="width 7"), kc.ArgumentError, "no case is named"),
        ("acme", dict(device="gpu"), kc.ArgumentError, "device"),
        ("acme", dict(dtypes=[torch.int8]), kc.ArgumentError, "dtypes"),
        ("acme", dict(timeout=0), kc.ArgumentError, "timeout"),
    ],
)
def test_a_mistake_is_an_error_that_names_it(backend, options, error, words, add_backend):
    add_backend("acme", kernel())
    with pytest.raises(error, match=words):
        check(backend, **options)


def test_an_exception_is_shown_with_the_kernels_line(add_backend):
    def misshapen(x):
        return x.view(5, 5)

    add_backend("acme", kernel(misshapen))
    (failure,) = check("acme", case=ONE).results[0].failures
    assert "RuntimeError" in failure.message
    assert failure.message.endswith(f"{__file__}:{misshapen.__code__.co_firstlineno + 1}, in misshapen")


def test_an_outsiders_op_is_held_to_its_body(define_op, add_backend):
    @define_op("checked::swish", samples=[(torch.randn(3, 40),), (torch.randn(5), 2.0)])
    def swish(x: Tensor, beta: float = 1.0) -> Tensor:
        return x * torch.sigmoid(beta * x)

    def right(x, beta=1.0):
        return (x.double() / (1 + torch.exp(-beta * x.double()))).to(x.dtype)

    def ignores_beta(x, beta=1.0):
        return right(x)

    def assumes_contiguity(x):
        return right(x.as_strided(x.shape, torch.empty(x.shape).stride()))

    add_backend(
        "acme", *(kc.Kernel(swish, fn, differentiable=True) for fn in (right, ignores_beta, assumes_contiguity))
    )
    results = by_name(check("acme"))
    assert (results["right"].status, results["right"].cases, results["right"].gradients) == ("passed", 16, 16)
    assert {"sample 2" in each.case for each in results["ignores_beta"].failures} == {True}
    assert {"with gaps" in each.case for each in results["assumes_contiguity"].failures} == {True}


def test_what_an_op_writes_is_checked_and_nothing_else_may_change(define_op, add_backend):
    @define_op("checked::add_into", samples=[(torch.randn(9), torch.randn(9))], mutates=["total"])
    def add_into(total: Tensor, x: Tensor) -> None:
        total.add_(x)

    def right(total, x):
        total += x

    def forgets(total, x):
        pass

    def clobbers(total, x):
        total.copy_(x.add_(total))

    add_backend("acme", *(kernel(fn, add_into) for fn in (right, forgets, clobbers)))
    results = by_name(check("acme"))
    assert results["right"].status == "passed"
    assert "'total' after the call" in results["forgets"].failures[0].message
    assert "it wrote to 'x'" in results["clobbers"].failures[0].message


def test_an_op_without_samples_leaves_its_kernels_untested(define_op, add_backend):
    @define_op("checked::twice")
    def twice(x: Tensor) -> Tensor:
        return x * 2

    add_backend("acme", kernel(lambda x: x + x, twice))
    (result,) = check("acme").results
    assert result.status == "untested"
    assert "samples=" in result.reason


def test_the_command_prints_json_and_exits_by_the_verdict(add_backend, capsys):
    add_backend("acme", kernel(), kernel(lambda x: print("chatter") or norm(x) + 1, name="wrong"))
    assert main(["check", "acme/norm", "--case", ONE]) == 0
    assert "acme/norm on cpu: ok" in capsys.readouterr().out
    assert main(["check", "acme", "--op", "rms_norm", "--case", ONE, "--json"]) == 1
    said = json.loads(capsys.readouterr().out)
    assert [said["ok"], *(each["status"] for each in said["results"])] == [False, "passed", "failed"]
    assert main(["check", "acne"]) == 2


INSTALLED = """
    import ctypes, torch, kernel_core as kc

    @kc.define_op("acme::twice", samples=[(torch.ones(3),), (torch.ones(4),), (torch.ones(5),)])
    def twice(x: torch.Tensor) -> torch.Tensor:
        return x * 2

    def crashes(x):
        return ctypes.string_at(8) if len(x) == 4 else x + x

    def drops_the_tail(x):
        return x + torch.nn.functional.pad(x[:4], (0, max(len(x) - 4, 0)))

    @kc.hookimpl
    def provides_backend():
        return kc.Backend("acme", "cpu")

    @kc.hookimpl
    def kernel_for_op(op):
        return [kc.Kernel(twice, fn, dtypes=[torch.float32], contiguous=True) for fn in (crashes, drops_the_tail)]
"""


def test_an_installed_plugin_and_its_own_op_are_checked_past_a_crash(add_distribution, run_python):
    add_distribution("acme", INSTALLED)
    script = """
        from kernel_core.testing import check

        for result in check("acme").results:
            print(result.kernel, result.cases, *(f"{each.kind} in {each.case}" for each in result.failures))
    """
    assert run_python(script).splitlines() == [
        "acme/crashes 2 crash in float32: sample 2",
        "acme/drops_the_tail 3 values in float32: sample 3",
    ]


@pytest.mark.parametrize(
    "fault",
    [
        lambda x: norm(x) + (x.shape[-1] == 257),
        lambda x: norm(x) + (x.shape[-1] == 257 and not x.is_contiguous()),
        lambda x: ctypes.string_at(8) if x.shape[-1] == 1 else norm(x),
    ],
    ids=["values", "strides", "crash"],
)
def test_the_printed_lines_reproduce_the_failure_until_it_is_mended(fault, add_backend):
    plugin = add_backend("acme", kernel(fault, name="tiled"))
    report = check("acme")
    first = report.results[0].failures[0]
    lines = textwrap.dedent(re.search(r"to reproduce the first:\n(.*\n.*)", str(report))[1])
    with pytest.raises(AssertionError, match="1 case, 1 failed") as again:
        exec(lines)
    assert first.case in str(again.value)
    assert first.message.splitlines()[0] in str(again.value)
    kc.unregister(plugin)
    add_backend("acme", kernel(name="tiled"))
    exec(lines)


def test_dtypes_narrow_the_cases_and_skip_kernels_for_others(add_backend):
    add_backend(
        "acme",
        kernel(lambda x: norm(x.float()), dtypes=[*F32, torch.bfloat16]),
        kernel(name="wide", dtypes=[torch.float64]),
    )
    results = by_name(assert_conforms("acme", dtypes=F32, quick=True))
    assert [each.status for each in results.values()] == ["passed", "skipped"]
    assert not check("acme/wide", dtypes=F32, quick=True).ok
    failures = check("acme", dtypes=torch.bfloat16, quick=True).results[0].failures
    assert {each.case.partition(":")[0] for each in failures} == {"bfloat16"}
    assert main(["check", "acme", "--dtype", "f32", "--quick"]) == 0


def test_another_thread_sees_nothing_of_a_check_in_this_process(add_backend):
    seen, drawn, made, pool = set(), [], [], ThreadPoolExecutor(1)

    def look():
        seen.add((kc.explain("rms_norm", torch.ones(8)).chosen.backend, tuple(warnings.filters)))
        drawn.append(torch.rand(1, dtype=torch.float64).item())

    def own_samples():
        pool.submit(look).result()
        made.append(torch.randn(2, 8) + torch.nn.Linear(8, 2).weight.detach())
        return [(made[-1],)]

    add_backend("acme", kernel(lambda x: pool.submit(look).result() or norm(x), samples=own_samples))
    check("acme", case=ONE, isolate=False)  # torch's lazy imports add filters of their own
    kc.configure(disable=["acme", "cpu_simd"])
    seen.clear()
    assert check("acme", quick=True, dtypes=F32, isolate=False).ok
    pool.shutdown()
    assert seen == {("cpu_ref", tuple(warnings.filters))}
    assert len(set(drawn)) == len(drawn)
    assert torch.equal(made[0], made[1])


def test_gradients_are_checked_after_autograd_has_started_its_threads(run_python):
    """A GPU build of torch starts them here, with or without a card, and then refuses autograd in a fork."""
    code = """
    import types, torch, kernel_core as kc
    from kernel_core.testing import assert_conforms

    with torch._subclasses.FakeTensorMode():
        pass
    torch.ones((), requires_grad=True).backward()
    norm = lambda x: (x * x.square().mean(-1, keepdim=True).add(1e-6).rsqrt()).contiguous()
    kernel = kc.Kernel("rms_norm", norm, dtypes=[torch.float32], differentiable=True)
    backend = kc.hookimpl(lambda: kc.Backend("acme", "cpu"))
    kernels = kc.hookimpl(lambda op: [kernel] * (op.name == "rms_norm"))
    kc.register(types.SimpleNamespace(provides_backend=backend, kernel_for_op=kernels))
    print(assert_conforms("acme", dtypes=torch.float32, quick=True).results[0].gradients)
    """
    assert int(run_python(code)) > 0
