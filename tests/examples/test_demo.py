import importlib
import os
import socket
import subprocess
import sys

import pytest
import torch

import kernel_core as kc


def run_demo(root, **environment):
    command = [sys.executable, "examples/demo.py", "What is the capital of France?", "--tokens", "8"]
    done = subprocess.run(command, cwd=root, env=os.environ | environment, capture_output=True, text=True, timeout=200)
    assert done.returncode == 0, done.stdout + done.stderr
    assert "cpu_simd and cpu_ref generated the same" in done.stdout
    return done.stdout


@pytest.mark.usefixtures("checkpoint")
def test_the_demo_answers_with_the_trained_model(root):
    output = run_demo(root)
    assert "Paris" in output
    assert "tokens/s" in output


def test_without_the_hub_the_demo_says_so_and_runs_random_weights(root, tmp_path):
    output = run_demo(root, HF_HUB_OFFLINE="1", HF_HOME=str(tmp_path), HF_HUB_CACHE=str(tmp_path))
    assert "cannot fetch HuggingFaceTB/SmolLM2-135M-Instruct" in output
    assert "random weights" in output


def test_a_hub_that_refuses_connections_is_reported(root, tmp_path):
    with socket.socket() as closed:  # bound and not listening
        closed.bind(("127.0.0.1", 0))
        hub = dict(
            HF_ENDPOINT=f"http://127.0.0.1:{closed.getsockname()[1]}", NO_PROXY="127.0.0.1", no_proxy="127.0.0.1"
        )
        environment = os.environ | hub | dict(HF_HUB_OFFLINE="0", HF_HOME=str(tmp_path), HF_HUB_CACHE=str(tmp_path))
        command = [sys.executable, "-c", "import llama; llama.download()"]
        done = subprocess.run(command, cwd=root / "examples", env=environment, capture_output=True, timeout=60)
    assert b"OSError: cannot fetch HuggingFaceTB/SmolLM2-135M-Instruct from the model hub (ConnectError)" in done.stderr


def test_the_demo_fails_if_the_native_kernels_change_the_text(llama, monkeypatch):
    demo = importlib.import_module("demo")
    torch.manual_seed(0)
    model = llama.Llama(llama.Config(200, 32, 48, 2, 4, 2, eos_token_id=-1))
    right = kc.ops.gated_activation

    def wrong_when_native(gate, up):
        native = kc.explain("gated_activation", gate, up).chosen.backend == "cpu_simd"
        return right(gate, up) * (-50 if native else 1)

    monkeypatch.setattr(kc.ops, "gated_activation", wrong_when_native)
    monkeypatch.setattr(demo, "load_model", lambda: (model, None))
    monkeypatch.setattr(sys, "argv", ["demo.py", "--tokens", "4"])
    with pytest.raises(SystemExit, match="FAILED: cpu_simd generated"):
        demo.main()
