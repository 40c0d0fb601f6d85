"""The benchmarks run, and refuse wrong results. No test here depends on a time."""

import importlib
import json
import re
import subprocess
import sys
from dataclasses import replace

import pytest
import torch

import kernel_core as kc

pytestmark = pytest.mark.slow


def run(root, *arguments):
    command = [sys.executable, "-m", *arguments, "--json"]
    return json.loads(subprocess.run(command, cwd=root, stdout=subprocess.PIPE, check=True).stdout)


@pytest.fixture
def bench(root, monkeypatch):
    """bench("cases") is that module of benchmarks. Inputs are not multiplied to outgrow the caches."""
    monkeypatch.syspath_prepend(root)
    monkeypatch.setattr("benchmarks.measuring.copies_beyond_cache", lambda nbytes: 2)
    return lambda name: importlib.import_module(f"benchmarks.{name}")


def small_cases(cases):
    for dtype in cases.FLOATS:
        yield from (cases.row_wise(op, 3, 512, dtype) for op in cases.ROW_WISE if op != "rope")
        yield from (cases.rope(3, 16, dtype), cases.attention(1, 64, dtype), cases.linear(1, 64, 64, dtype))
        yield from (cases.quantized_linear(1, 128, 64, dtype, bits, True) for bits in (8, 4))
    yield from (cases.quantized_matmul(1, 128, 64, dtype) for dtype in (*cases.FLOATS, torch.int8))
    yield cases.linear(256, 512, 512, torch.float32)


def test_every_op_is_timed_beside_its_peers_and_its_limit(bench):
    cases = bench("cases")
    for phase in ("decode", "prefill"):
        assert {case.op for case in cases.CASES if case.phase == phase} == set(cases.OPS)
    results = [bench("measuring").measure(case, rounds=1, with_compile=False) for case in small_cases(cases)]
    assert {result.op for result in results} == set(cases.OPS)
    assert {result.limit for result in results} == {"copy", "read", "arithmetic"}
    assert all({"kc", "limit", result.eager_route} <= result.microseconds.keys() for result in results)


def test_runs_merge_into_one_file_and_resume(bench, tmp_path, monkeypatch, capsys):
    path = tmp_path / "ops.json"

    def run_ops(*arguments):
        options = ["--dtype", "float32", "--rounds", "1", "--no-compile", "--results", str(path)]
        monkeypatch.setattr(sys, "argv", ["ops", *options, *arguments])
        bench("ops").main()
        return json.loads(path.read_text())

    first = run_ops("--op", "rope", "--phase", "decode")
    second = run_ops("--op", "rms_norm", "rope", "--phase", "decode", "--resume")
    assert [result["op"] for result in second["results"]] == ["rms_norm", "rope"]
    assert second["results"][1] == first["results"][0]
    assert first["machine"]["cpu"] in capsys.readouterr().out
    third = run_ops("--op", "softmax", "--phase", "scaling")
    assert third["results"] == second["results"]
    assert [growth["axis"] for growth in third["scaling"]] == ["rows", "width"]

    path.write_text(json.dumps({**third, "machine": {**third["machine"], "cpu": "another CPU"}}))
    with pytest.raises(SystemExit):
        run_ops("--op", "rope")
    assert "holds figures from another CPU" in capsys.readouterr().err


def test_the_report_weighs_ops_alike_and_keeps_targets_out_of_the_docs(bench, tmp_path):
    results = bench("results").Results(bench("harness").machine())
    for case in bench("cases").CASES:
        eager = {("softmax", "decode"): 2.0**22, ("rope", "large"): 0.5}.get((case.op, case.phase), 1)
        times, dtype = dict(kc=1, eager=eager, limit=1, compile=2), str(case.dtype).removeprefix("torch.")
        results.add(
            bench("measuring").Result(case.op, case.phase, case.shape, dtype, "k", "eager", "copy", 8, 0, times)
        )
    text = bench("report").as_text(results)
    assert re.search(r"2\.00x over 11 ops +\| no ", text)
    assert re.search(r"0\.50x at worst: rope.*\| no, in 2 of", text)
    assert re.search(r"ahead of torch.compile.*\| yes", text)

    (tmp_path / "ops.md").write_text("stale\n")
    bench("report").publish(results, tmp_path)
    page = (tmp_path / "ops.md").read_text()
    assert "is 2.00x the fastest eager route" in page
    assert page.endswith(text[text.index("Median microseconds") :] + "\n")
    assert not re.search(r"stale|target|at worst|\| (yes|no)\b", page)
    assert (tmp_path / "ops.png").read_bytes().startswith(b"\x89PNG")
    assert bench("results").load(tmp_path / "ops.json") == results


def test_overhead_reports_dispatch_and_memory(root):
    figures = run(root, "benchmarks.overhead", "--only", "dispatch", "memory", "--shapes", "100")["results"]
    assert {"a cache miss adds (us)", "resident memory after 100 of 100 distinct shapes (MB)"} <= figures.keys()


def test_onednn_is_timed_on_both_sides_of_its_limits(bench, monkeypatch, capsys):
    if not torch.cpu.get_capabilities().get("avx2"):
        pytest.skip("onednn does not run on this CPU")
    monkeypatch.setattr("benchmarks.onednn.copies_beyond_cache", lambda nbytes: 2)
    bench("onednn").main(["--weight", "Llama-3.2-3B query", "--rows", "1", "17", "--rounds", "1", "--json"])
    few, more, *_ = json.loads(capsys.readouterr().out)["results"]
    assert few["microseconds"].keys() == more["microseconds"].keys() == {"onednn", "cpu_simd", "torch"}
    assert (few["picked"].partition("/")[0], more["picked"]) == ("cpu_simd", "onednn/float32")
    monkeypatch.setattr("benchmarks.onednn._eager", lambda x, weight: 1.01 * x @ weight.T)
    with pytest.raises(AssertionError, match="torch gave a wrong result"):
        bench("onednn").main(["--weight", "BERT-base up", "--dtype", "float32"])


def test_a_wrong_kernel_or_peer_is_not_timed(bench):
    case, measure = bench("cases").row_wise("rms_norm", 1, 64, torch.float32), bench("measuring").measure

    def wrong(x, weight=None):
        return x.clone()

    with kc.use(kernels=[kc.Kernel("rms_norm", wrong)]), pytest.raises(AssertionError, match="kc gave a wrong result"):
        measure(case, rounds=1, with_compile=False)
    with pytest.raises(AssertionError, match="peer gave a wrong result"):
        measure(replace(case, routes={"peer": bench("routes").Route(wrong)}), rounds=1, with_compile=False)


def test_a_mixture_is_measured_beside_a_dense_model(root):
    results = run(root, "benchmarks.mixtures", "--model", "mixtral", "--layers", "1", "--rounds", "1")["results"]
    assert [each["model"] for each in results] == ["llama", "mixtral"]
    assert results[1]["megabytes"] > results[0]["megabytes"]
    assert results[1]["of_float32"] < 0.3


def test_decoders_of_other_families_have_llamas_size(root):
    results = run(root, "benchmarks.decoders", "--model", "gpt_neox", "--layers", "1", "--rounds", "1")["results"]
    assert [each["model"] for each in results] == ["llama", "gpt_neox"]
    assert results[1]["megabytes"] == pytest.approx(results[0]["megabytes"], rel=0.01)


def test_a_generated_plugins_check_is_timed(root):
    (result,) = run(root, "benchmarks.conformance", "generated")["results"]
    assert (result["ops"], result["kernels"]) == (3, 3)
    assert result["cases"] > 100


def test_quantizing_reports_perplexity_and_size_for_each_width(bench):
    try:
        with torch.no_grad():
            floats, int8, int4 = bench("quantizing").accuracy("distilbert/distilgpt2", 1)
    except OSError as error:
        pytest.skip(f"cannot fetch the model: {error!s:.200}")
    assert floats["megabytes"] > int8["megabytes"] > int4["megabytes"]
    assert int8["perplexity"] == pytest.approx(floats["perplexity"], rel=0.015)


def test_every_way_of_training_gives_the_stock_gradients_and_is_timed(bench):
    seconds = bench("training").measure(layers=1, tokens=8, rounds=1, backend="aot_eager")
    assert len(seconds) == 4
    assert min(seconds.values()) > 0


def test_lora_follows_the_stock_loss_and_keeps_less(bench, checkpoint, monkeypatch):
    lora, ways = bench("lora"), ["stock", "float32, fused loss"]
    monkeypatch.setattr(lora, "LONGEST", 16)
    stock, ours = lora.curves(ways, "all", 3, num_hidden_layers=2)
    assert ours["losses"] == pytest.approx(stock["losses"], abs=1e-3)
    stock, ours = lora.steps(ways, "all", 1, padded=True, num_hidden_layers=2)
    assert 0 < ours["megabytes"] < stock["megabytes"] / 2


def test_the_hosts_time_is_measured_beside_another_checkout(root):
    found = run(root, "benchmarks.gpu_host", "--peer", root, "--layers", "1", "--rounds", "1")["microseconds"]
    assert found["rms_norm"].keys() == {"ours", "peer"}
    assert {f"{family}, int4" for family in ("llama", "gemma", "gpt2")} <= found.keys()


def test_the_fused_loss_peaks_far_below_torchs(root):
    size = ["--tokens", "256", "--classes", "20000", "--width", "32"]
    plain, fused = run(root, "benchmarks.loss", *size, "--rounds", "1")["results"]
    assert plain["megabytes"] > 2 * 256 * 20000 * 4 / 1e6
    assert fused["of_torch"] < 0.1
