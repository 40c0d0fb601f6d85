"""`make gpu`, interpreted, in a fresh clone, on a Python that has no kernel-core, no installer and no package index."""

import os
import subprocess
import venv
from importlib import metadata
from pathlib import Path

import pytest
from gpu_check.conformance import OPS
from gpu_check.processes import Place
from packaging.requirements import Requirement
from packaging.utils import canonicalize_name

pytestmark = pytest.mark.emulated

ROOT = Path(__file__).parents[3]
NEEDED = ("torch", "triton", "numpy", "pluggy", "rich")
NEVER_LENT = {"pip", "setuptools", "importlib-metadata"}
FLOAT32_ONLY = "cross_entropy/torch"
TITLE = "# kernel-core on no card (Triton's interpreter, configured for sm_80): "


def with_requirements(names):
    found, waiting = {}, [Requirement(name) for name in names]
    while waiting:
        wanted = waiting.pop()
        name = canonicalize_name(wanted.name)
        if name in NEVER_LENT or (name in found and not wanted.extras):
            continue
        found[name] = metadata.distribution(name)
        for each in map(Requirement, found[name].requires or ()):
            if not each.marker or any(each.marker.evaluate({"extra": extra}) for extra in {"", *wanted.extras}):
                waiting.append(each)
    return found.values()


class Machine:
    def __init__(self, folder):
        self.clone, self.lent, self.venv = folder / "clone", folder / "lent", folder / "venv"
        git = ["git", "-c", "user.name=test", "-c", "user.email=test@example.org", "-c", "commit.gpgsign=false"]
        subprocess.run([*git, "init", "-q", "--bare", folder / "origin"], check=True)
        for command in (["add", "--all"], ["commit", "-qm", "The working state"]):
            subprocess.run([*git, f"--git-dir={folder}/origin", f"--work-tree={ROOT}", *command], cwd=ROOT, check=True)
        subprocess.run([*git, "clone", "-q", folder / "origin", self.clone], check=True)
        venv.create(self.venv, symlinks=True)
        self.lent.mkdir()

    def lend(self, *names):
        """By way of PYTHONPATH, as a cluster's modules do."""
        for distribution in with_requirements(names):
            for top in {each.parts[0] for each in distribution.files} - {"..", "__pycache__"}:
                if not (self.lent / top).exists():
                    (self.lent / top).symlink_to(distribution.locate_file(top))

    def make_gpu(self, options, *, succeeds=True, **variables):
        """Gives what it printed. CI may be slow, so time is no limit unless `options` make it one."""
        inherited = {
            name: value for name, value in os.environ.items() if not name.startswith(("PYTHON", "KERNEL_CORE"))
        }
        installed = set(self.venv.rglob("*"))
        result = subprocess.run(
            ["make", "gpu", f"PYTHON={self.venv}/bin/python", f"GPU_OPTIONS=--interpret sm_80 --minutes 60 {options}"],
            cwd=self.clone,
            env=inherited | {"PIP_NO_INDEX": "1", "PYTHONPATH": str(self.lent), "OMP_NUM_THREADS": "1"} | variables,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            text=True,
        )
        assert (result.returncode == 0) == succeeds, result.stdout[-12_000:]
        assert set(self.venv.rglob("*")) == installed
        assert not subprocess.check_output(["git", "status", "--porcelain"], cwd=self.clone)
        return result.stdout

    def report(self):
        return (self.clone / "gpu-report.md").read_text(encoding="utf-8")


@pytest.fixture
def machine(tmp_path):
    return Machine(tmp_path)


def rows_of(report):
    return [[cell.strip() for cell in line.split("|")[1:-1]] for line in report.splitlines() if line.startswith("|")]


def test_every_stage_runs_with_the_plain_decoder(machine):
    machine.lend(*NEEDED)
    machine.make_gpu("")
    report = machine.report()
    assert report.startswith(f"{TITLE}PASSED (interpreted; only bfloat16; quick cases; {FLOAT32_ONLY} not covered)\n")
    assert "- plugins: cpu_ref, cuda, rocm, found by importlib.metadata\n" in report
    assert "- the core's C extensions: built\n" in report
    assert "a plain torch decoder" in report
    assert "RUN_ON_HARDWARE" not in report
    rows = rows_of(report)
    assert {row[0] for row in rows if row[1] == "passed"} == {"bfloat16", "int4"}
    assert {"stock", "kernelized, bfloat16", "kernelized, int4", "torch.compile"} <= {row[0] for row in rows}
    declared = {(op, name) for op in OPS for name in Place("sm_80").kernels(op)} - {tuple(FLOAT32_ONLY.split("/"))}
    assert {(row[0], row[1]) for row in rows if row[-1].startswith("passed: ")} == declared
    timed = {(row[1].split()[0], row[2].split()[0]) for row in rows if row[0] in ("prefill", "decode")}
    assert timed >= declared | {("linear_add", "parts"), ("cached_attention", "parts")}


def test_the_model_is_transformers_llama_where_that_is_installed_and_needs_no_compiler(machine):
    machine.lend(*NEEDED, "transformers")
    machine.make_gpu("--stage model", CC="/no/compiler")
    report = machine.report()
    assert report.startswith(f"{TITLE}PASSED (interpreted; no conformance or speed stage)\n")
    assert f"Llama of Transformers {metadata.version('transformers')}" in report
    assert "- the core's C extensions: not built" in report


def test_a_run_that_has_no_time_does_not_pass(machine):
    machine.lend(*NEEDED)
    machine.make_gpu("--op rope --minutes 0", succeeds=False)
    limits = "interpreted; no model stage; only rope; only bfloat16; quick cases; cut short by time"
    assert machine.report().startswith(f"{TITLE}INCOMPLETE ({limits})\n")


def test_it_names_the_packages_that_are_missing(machine):
    machine.lend("torch", "triton", "numpy")
    assert "python lacks pluggy, rich. " in machine.make_gpu("", succeeds=False)


def test_it_says_why_an_old_interpreter_cannot_run_on_a_new_numpy(python):
    said = python(
        "-c",
        """
import numpy, triton
from gpu_check.machine import software

for triton.__version__, numpy.__version__, interpreting in [
    ("3.6.0", "2.3.5", True), ("3.7.0", "2.5.2", True), ("3.6.0", "2.5.2", False), ("3.6.0", "2.4.0", True)
]:
    try:
        print(bool(software(interpreting=interpreting)))
    except SystemExit as stop:
        print(stop)
""",
    ).splitlines()
    assert said[:3] == ["True"] * 3
    assert "--interpret cannot run with Triton 3.6.0 and NumPy 2.4.0" in said[3]


def test_a_card_that_has_an_entry_is_measured_against_the_same_defaults(python):
    said = python(
        "-c",
        """
import torch, kernel_core as kc
from gpu_check import benchmark, models
from gpu_check.processes import Place
from kernel_core_cuda._targets import RUN_ON_HARDWARE

RUN_ON_HARDWARE["sm_90"] = {"rms_norm/triton"}
place = Place("sm_90")
place.prepare()
place.call_as_users_do()
print(kc.explain("rms_norm", torch.ones(1, 64), torch.ones(64)).chosen.name)
_, timing = next(benchmark.measure_each(place, benchmark.workloads(["rms_norm"], models.SMOL, 2)))
print(timing.default, *sorted(timing.kernels))
""",
    ).splitlines()
    assert said[0].startswith("triton")
    assert said[1] == "torch torch triton"
