import os
import subprocess
import sys
from pathlib import Path

import pytest

PLUGIN = Path(__file__).parents[1]
sys.path.append(str(PLUGIN))  # for gpu_check, which is not installed


@pytest.fixture
def python():
    """Runs a new interpreter that finds `gpu_check`, and gives its output. Triton is patched only in such a one."""

    def run(*arguments, **variables):
        inherited = {name: value for name, value in os.environ.items() if not name.startswith("KERNEL_CORE_")}
        result = subprocess.run(
            [sys.executable, *map(str, arguments)],
            env=inherited | {"PYTHONPATH": str(PLUGIN), "OMP_NUM_THREADS": "1"} | variables,
            capture_output=True,
            text=True,
        )
        assert result.returncode == 0, f"{result.stdout[-6000:]}\n{result.stderr[-6000:]}"
        return result.stdout

    return run
