"""What `make gpu` concludes, from made-up results."""

from dataclasses import replace
from types import SimpleNamespace

import pytest
import torch
from gpu_check import models, ranking
from gpu_check.benchmark import COMPILED, EAGER, Timing
from gpu_check.conformance import DTYPES, Shard
from gpu_check.findings import Findings, Scope
from gpu_check.report import markdown
from gpu_check.whole_model import STOCK, ModelCheck, ModelPlan, ModelSpeed, layers_that_fit

from kernel_core.testing import Report


def timing(op, default, **kernels):
    """Each kernel has its seconds on the device, and from Python. The peers beat them all."""
    device, host = ({name: each[n] for name, each in kernels.items()} | {EAGER: 0.1, COMPILED: 0.1} for n in (0, 1))
    return Timing(op, default, 1000, device, host)


def outcome(status, problems=()):
    result = SimpleNamespace(op="rms_norm", kernel="triton", status=status, summary="", failures=())
    return Report("cuda", "cuda:0", (result,), problems, (), 1.0)


@pytest.fixture
def full_run():
    shards = [Shard("rms_norm", (dtype,), quick, "triton") for quick in (True, False) for dtype in DTYPES]
    return Findings(
        Scope("sm_90"),
        {"card": "H100"},
        shards,
        dict.fromkeys(shards, outcome("passed")),
        ModelPlan(models.LLAMA_2, 9, (512,), 32),
        [ModelCheck(weights, "Llama", 0.01, 0.03, ("rms_norm/triton",), ()) for weights in ("bfloat16", "int4")],
        dict.fromkeys((STOCK, COMPILED), ModelSpeed(0.1, 0.01, 15 * 10**9)),
        {("decode", "rms_norm"): timing("rms_norm", "torch", torch=(2, 2), triton=(1, 2))},
        bandwidth=3e12,
    )


def title_of(findings):
    report = markdown(findings)
    title = report.splitlines()[0].removeprefix("# kernel-core on H100: ")
    assert ("RUN_ON_HARDWARE" in report) == (title == "PASSED")
    return title


def test_a_full_run_passes_and_ends_with_the_entry(full_run):
    assert title_of(full_run) == "PASSED"
    report = markdown(full_run)
    assert report.endswith('```python\n"sm_90": {"rms_norm/triton"},\n```\n')
    assert "The model has 9 layers, where Llama-2-7B has 32." in report
    (row,) = [line for line in report.splitlines() if line.startswith("| stock")]
    assert row.replace("|", "").split() == ["stock", "5120", "1.00x", "100.0", "1.00x", "1500", "50%"]


@pytest.mark.parametrize(
    ("limit", "named"),
    [
        (dict(interpreted=True), "interpreted"),
        (dict(ops=["rms_norm"]), "only rms_norm"),
        (dict(dtypes=DTYPES[:2]), "only bfloat16, float16"),
        (dict(quick=True), "quick cases"),
        (dict(stages=["conformance", "speed"]), "no model stage"),
    ],
)
def test_the_title_names_each_limit(full_run, limit, named):
    full_run.scope = replace(full_run.scope, **limit)
    assert title_of(full_run) == f"PASSED ({named})"


@pytest.mark.parametrize(
    "lose",
    [
        lambda run: run.outcomes.pop(run.planned[-1]),
        lambda run: run.model_checks.pop(),
        lambda run: run.model_speeds.pop(COMPILED),
        lambda run: run.timings.update({("prefill", "rms_norm"): None}),
    ],
    ids=["shard", "model", "compiled model", "timing"],
)
def test_what_did_not_end_is_not_passed(full_run, lose):
    lose(full_run)
    assert title_of(full_run) == "INCOMPLETE (cut short by time)"


def test_all_cases_make_up_for_quick_ones_that_did_not_end(full_run):
    del full_run.outcomes[full_run.planned[0]]
    assert title_of(full_run) == "PASSED"


@pytest.mark.parametrize("status", ["untested", "skipped"])
def test_a_kernel_that_ran_no_case_is_not_covered(full_run, status):
    full_run.outcomes |= {each: outcome(status) for each in full_run.planned if each.dtypes == (torch.float32,)}
    assert title_of(full_run) == "PASSED"
    assert "rms_norm/triton took no case in float32." in markdown(full_run)
    full_run.outcomes = dict.fromkeys(full_run.planned, outcome(status))
    assert title_of(full_run) == "INCOMPLETE (rms_norm/triton not covered)"


def test_a_run_in_one_dtype_passes_for_the_kernels_that_take_it_if_any_does(full_run):
    full_run.scope = replace(full_run.scope, dtypes=DTYPES[:1])
    full_run.planned = [Shard("rms_norm", DTYPES[:1], False, name) for name in ("torch", "triton")]
    full_run.outcomes = dict.fromkeys(full_run.planned, outcome("untested"))
    assert title_of(full_run) == "INCOMPLETE (only bfloat16; 2 kernels not covered)"
    full_run.outcomes[full_run.planned[1]] = outcome("passed")
    assert title_of(full_run) == "PASSED (only bfloat16; rms_norm/torch not covered)"


@pytest.mark.parametrize(
    "spoil",
    [
        lambda run: run.outcomes.update({run.planned[0]: outcome("failed")}),
        lambda run: run.outcomes.update({run.planned[0]: outcome("untested", ("the plugin is broken",))}),
        lambda run: run.outcomes.update({run.planned[0]: "its process ended with status -11"}),
        lambda run: run.model_checks.append(replace(run.model_checks.pop(), problems=("rope fell back",))),
        lambda run: run.timings.update({("prefill", "rms_norm"): "a result differs"}),
        lambda run: run.errors.append("the copy broke off"),
    ],
    ids=["case", "problem", "crash", "model", "timing", "stage"],
)
def test_any_failure_fails_the_run(full_run, spoil):
    spoil(full_run)
    assert title_of(full_run) == "FAILED"


@pytest.mark.parametrize(
    ("second", "ranks"),
    [
        (timing("rope", "torch", torch=(2, 2), triton=(1, 2)), True),
        (timing("rope", "torch", torch=(2, 2)), True),
        (timing("rope", "triton", triton=(1, 1)), True),
        (timing("rope", "torch", torch=(2, 2), triton=(2, 1)), False),
        (timing("rope", "torch", torch=(2, 2), triton=(1, 3)), False),
    ],
    ids=["wins again", "declines", "is the default", "ties on the device", "is slower from Python"],
)
def test_a_kernel_ranks_if_it_beat_the_default_wherever_they_met(second, ranks):
    first = timing("rope", "torch", torch=(2, 2), triton=(1, 1))
    assert ranking.faster_kernels([first, second]) == ["rope/triton"] * ranks


def test_the_entry_has_each_ops_own_winners_and_never_the_parts():
    timings = [
        timing("attention", "sdpa", sdpa=(2, 2), decode=(1, 1), tiled=(3, 1)),
        timing("linear_add", "decode", decode=(2, 2), parts=(1, 1)),
        timing("linear_add", "parts", dense=(1, 1), parts=(2, 2)),
    ]
    assert ranking.entry("gfx942", timings) == '"gfx942": {"attention/decode", "linear_add/dense"},'
    assert ranking.entry("sm_80", timings[1:2]) == '"sm_80": set(),'


def test_the_whole_model_fits_an_h100_and_a_part_of_it_a_small_card():
    assert layers_that_fit(models.LLAMA_2, 79 * 10**9) >= 32
    assert 1 <= layers_that_fit(models.LLAMA_2, 8 * 10**9) <= 4
