import subprocess
import sys
import textwrap

import pytest
import torch
from kernel_core_cpu_simd._native import variants

FEATURES = {name for name, value in torch.cpu.get_capabilities().items() if value is True}


def pytest_configure(config):
    config.addinivalue_line("markers", "emulated: runs under qemu, which is slow")


@pytest.fixture(scope="session", params=sorted({variant for _, variant, _, _ in variants}))
def variant(request):
    return request.param


@pytest.fixture(scope="session")
def native(variant):
    """native(op) is the variant's builtin function. Skips the test if it was not built or this CPU cannot run it."""

    def find(op):
        for name, built, features, fn in variants:
            if (name, built) == (op, variant):
                if missing := set(features.split()) - FEATURES:
                    pytest.skip(f"this CPU lacks {sorted(missing)}")
                return fn
        pytest.skip(f"{op} has no {variant} variant")

    return find


@pytest.fixture
def run_python():
    """Runs a script in a new interpreter, and returns its output."""

    def run(script, *, prefix=()):
        command = [*prefix, sys.executable, "-c", textwrap.dedent(script)]
        done = subprocess.run(command, capture_output=True, text=True, timeout=300, check=False)
        assert done.returncode == 0, f"exit {done.returncode}\n{done.stdout}\n{done.stderr[-3000:]}"
        return done.stdout.strip()

    return run


@pytest.fixture(autouse=True)
def _seeded():
    torch.manual_seed(0)
