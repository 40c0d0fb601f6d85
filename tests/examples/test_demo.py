import importlib
import os
import socket
import subprocess
import sys

import pytest

import kernel_core as kc


@pytest.fixture
def small_demo(llama, monkeypatch):
    """The demo in this process, with no hub and a small model."""

    def download():
        raise OSError(f"cannot fetch {llama.MODEL}")

    config = llama.Config(200, 32, 48, 2, 4, 2, eos_token_id=0)
    monkeypatch.setattr(llama, "download", download)
    monkeypatch.setattr(llama, "Config", lambda: config)
    monkeypatch.setattr(sys, "argv", ["demo.py", "--tokens", "4"])
    return importlib.import_module("demo")


def run_demo(root):
    command = [sys.executable, "examples/demo.py", "What is the capital of France?", "--tokens", "8"]
    done = subprocess.run(command, cwd=root, capture_output=True, text=True, timeout=200)
    assert done.returncode == 0, done.stdout + done.stderr
    assert "(the same " in done.stdout
    return done.stdout


@pytest.mark.usefixtures("checkpoint")
@pytest.mark.slow
def test_the_demo_answers_with_the_trained_model(root):
    output = run_demo(root)
    assert output.count("capital of France is Paris") == 4
    assert "replayed as attention_block, mlp_block" in output
    assert output.count("MB   prompt") == 4


def test_without_the_hub_the_demo_says_so_and_runs_random_weights(small_demo, capsys):
    assert small_demo.main() == 0
    output = capsys.readouterr().out
    assert "No trained weights: cannot fetch" in output
    assert "(the same 4 tokens)" in output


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


def test_the_demo_fails_if_the_kernels_change_the_text(small_demo):
    wrong = kc.Kernel("gated_activation", lambda gate, up, activation: gate * up * -500)
    with kc.use(kernels=wrong), pytest.raises(SystemExit, match="FAILED: the kernelized model generated"):
        small_demo.main()
