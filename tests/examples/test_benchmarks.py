"""The benchmarks run, and refuse wrong results. No test here depends on a time."""

import importlib
import json
import subprocess
import sys

import pytest

import kernel_core as kc


def run(root, *arguments):
    command = [sys.executable, "-m", *arguments, "--json"]
    return json.loads(subprocess.run(command, cwd=root, stdout=subprocess.PIPE, check=True).stdout)


def test_every_op_is_timed_beside_its_peers(root):
    report = run(root, "benchmarks.ops", "--phase", "decode", "--dtype", "bfloat16", "--rounds", "1", "--no-compile")
    assert report["machine"]["cpu"]
    ops = {"rms_norm", "add_rms_norm", "gated_activation", "rope", "quantized_matmul"}
    assert {result["op"] for result in report["results"]} >= ops
    for result in report["results"]:
        assert {"kc", "copy", result["eager_route"]} <= result["microseconds"].keys()


def test_overhead_reports_dispatch_and_memory(root):
    figures = run(root, "benchmarks.overhead", "--only", "dispatch", "memory", "--shapes", "100")["results"]
    assert {"a cache miss adds (us)", "resident memory after 100 of 100 distinct shapes (MB)"} <= figures.keys()


def test_a_wrong_kernel_or_peer_is_not_timed(root, monkeypatch):
    monkeypatch.syspath_prepend(root)
    ops = importlib.import_module("benchmarks.ops")
    case = next(case for case in ops.CASES if (case.op, case.phase) == ("rms_norm", "decode"))

    def wrong(x, weight=None):
        return x.clone()

    with kc.use(kernels=[kc.Kernel("rms_norm", wrong)]), pytest.raises(AssertionError, match="kc gave a wrong result"):
        ops.measure(case, "float32", rounds=1, with_compile=False)
    monkeypatch.setitem(case.routes, "peer", wrong)
    with pytest.raises(AssertionError, match="peer gave a wrong result"):
        ops.measure(case, "float32", rounds=1, with_compile=False)
