import os
import subprocess
import sys
from pathlib import Path

import pytest

pytestmark = pytest.mark.slow

HERE = Path(__file__).parent


def on_two_processes(script):
    launcher = [sys.executable, "-m", "torch.distributed.run", "--nproc-per-node=2", "--local-addr=127.0.0.1"]
    result = subprocess.run(
        [*launcher, "--rdzv-backend=c10d", "--rdzv-endpoint=127.0.0.1:0", script],
        env={**os.environ, "GLOO_SOCKET_IFNAME": "lo0" if sys.platform == "darwin" else "lo"},
        capture_output=True,
        text=True,
        timeout=300,
    )
    assert result.returncode == 0, result.stderr
    return result.stdout


def test_ddp_and_fsdp_train_as_one_process_does_and_each_rank_chooses_for_itself():
    pytest.importorskip("peft")
    assert on_two_processes(HERE / "distributed_worker.py").count("finished") == 2


def test_the_tensor_parallel_example_matches_one_process():
    on_dtensors, on_shards = on_two_processes(HERE.parents[1] / "examples/tensor_parallel.py").split("On local shards")
    assert "cpu_simd" not in on_dtensors
    assert "cpu_simd" in on_shards
    assert "on 2 processes match" in on_shards
