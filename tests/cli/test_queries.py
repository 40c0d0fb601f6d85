"""backends, ops and explain."""

from types import SimpleNamespace

import torch

import kernel_core as kc


def softmax(x):
    return x.softmax(-1)


def test_backends_says_why_one_is_unavailable_and_describes_the_machine(cli, add_backend, monkeypatch):
    add_backend("acme", unavailable="no [bold] card", version="2.5")
    monkeypatch.setenv("OMP_NUM_THREADS", "3")
    lines = [" ".join(line.split()) for line in cli("backends").out.splitlines()]
    assert "acme 2.5 cpu unavailable: no [bold] card" in lines
    assert any(line.endswith("OMP_NUM_THREADS=3") for line in lines)
    report = cli("backends --json").json
    assert report["versions"]["torch"] == torch.__version__
    assert report["cpu"]["features"] == sorted(kc.explain("softmax", torch.ones(1)).call.device.features)


def test_backends_lists_accelerators_and_survives_a_broken_driver(cli, monkeypatch):
    def broken(device):
        raise RuntimeError("driver too old")

    kc.backends()  # plugins look at the real machine
    card = SimpleNamespace(name="Card", major=9, minor=0, total_memory=80 << 30)
    monkeypatch.setattr(torch.version, "hip", None)
    monkeypatch.setattr(torch.accelerator, "current_accelerator", lambda: torch.device("cuda"))
    monkeypatch.setattr(torch.accelerator, "device_count", lambda: 1)
    monkeypatch.setattr(torch.cuda, "get_device_properties", lambda device: card)
    assert "cuda:0 Card sm_90 80 GiB" in cli("backends").out
    monkeypatch.setattr(torch.cuda, "get_device_properties", broken)
    assert "cannot be queried: driver too old" in cli("backends").out


def test_ops_counts_kernels_and_names_unavailable_backends(cli, add_backend):
    add_backend("acme", kc.Kernel("softmax", softmax, name="a"), kc.Kernel("softmax", softmax, name="b"))
    add_backend("absent", unavailable="no card")
    output = cli("ops").out
    header, *rows = (line.split() for line in output.partition("\n\n")[0].splitlines())
    counts = {row[0]: row[header.index("acme")] for row in rows}
    assert (counts["softmax"], counts["rope"]) == ("2", "-")
    assert "absent" not in header
    assert "unavailable: no card" in output


def test_a_named_op_shows_its_signature_meaning_and_limits(cli, add_backend):
    add_backend("acme", kc.Kernel("softmax", softmax, dtypes=[torch.float16], alignment=16, capability=((8, 0), None)))
    output = cli("ops softmax").out
    assert output.startswith("softmax(x, dim=-1)\n\n  As `torch.softmax`.")
    assert "float16; capability from 8.0; aligned to 16 bytes; no gradients" in output
    assert cli("ops rope --json").json["ops"][0]["signature"] == "rope(x, cos, sin, *, interleaved=False)"


def test_explain_agrees_with_the_library(cli):
    x, weight = torch.ones(64, 8, dtype=torch.bfloat16).T, torch.ones(64, dtype=torch.bfloat16)
    wanted = kc.explain("rms_norm", x, weight, eps=1e-5)
    assert cli("explain rms_norm 8x64:bf16:T --json weight=64 eps=1e-5").json == wanted.to_dict()
    assert cli("explain rms_norm 8x64:bf16:T 64 1e-5").out == f"{wanted}\n"


def test_explain_exits_1_when_nothing_accepts(cli, add_backend):
    add_backend("acme", kc.Kernel("softmax", softmax), accepts=lambda kernel, call: "too short")
    result = cli("explain softmax 8 --backend acme")
    assert result.code == 1
    assert "acme/softmax  too short" in result.out
    assert cli("explain softmax 8 --backend acme --json").code == 1


def test_explain_assumes_absent_hardware(cli, add_backend):
    add_backend(
        "acme",
        kc.Kernel("softmax", softmax, capability=((9, 0), None)),
        device_type="cuda",
        unavailable="no card",
        assume_device=lambda arch: kc.Device("cuda", vendor="acme", capability=(int(arch), 0)),
    )
    assert "-> acme/softmax" in cli("explain softmax --assume acme:9 8x8").out
    assert "chosen, as a fallback" in cli("explain softmax 8x8 --assume acme:8").out


def test_json_has_no_infinity(cli):
    assert cli("explain rms_norm 8 eps=inf --json").json["arguments"]["eps"] == "inf"
