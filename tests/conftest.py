import gc
import os
import subprocess
import sys
import textwrap
from contextlib import suppress
from types import SimpleNamespace

import pytest
import torch
from hypothesis import settings

import kernel_core as kc

settings.register_profile("seeded", derandomize=True, deadline=None, database=None)
settings.load_profile("seeded")

# Autograd counts the devices at its first pass. On a GPU build it would count fake ones, had a test made fake tensors
# by then, and start threads for them; `check` could then no longer fork, which the tests of crashing kernels need.
torch.ones((), requires_grad=True).backward()


def pytest_collection_finish():
    """Torch and Transformers hold a million objects, which each full collection would otherwise go through."""
    gc.freeze()


@pytest.fixture
def add_backend():
    """Registers in-process plugins for one test: `add_backend("acme", kernel, ..., accepts=hook, priority=7)`."""
    added = []

    def add(name, *kernels, device_type="cpu", accepts=None, **options):
        plugin = SimpleNamespace(
            provides_backend=kc.hookimpl(lambda: kc.Backend(name, device_type, **options)),
            kernel_for_op=kc.hookimpl(lambda op: [kernel for kernel in kernels if kernel.op == op.name]),
        )
        if accepts:
            plugin.accepts_inputs = kc.hookimpl(lambda kernel, call: accepts(kernel, call))
        kc.register(plugin)
        added.append(plugin)
        return plugin

    yield add
    for plugin in added:
        with suppress(kc.BackendError):  # the test may have unregistered it
            kc.unregister(plugin)


@pytest.fixture(autouse=True)
def _process_settings():
    yield
    kc.configure()


@pytest.fixture
def ran():
    """Calls a function and gives the ids of the kernels that it ran."""

    def run(fn, *args, **kwargs):
        with kc.trace() as trace:
            fn(*args, **kwargs)
        return [f"{record.backend}/{record.name}" for record in trace.records]

    return run


@pytest.fixture
def run_python(tmp_path):
    """Runs code in a new interpreter, with `tmp_path` on its path and keywords as variables; gives its output."""

    def run(code, **variables):
        result = subprocess.run(
            [sys.executable, "-c", textwrap.dedent(code)],
            env={**os.environ, "PYTHONPATH": str(tmp_path), **variables},
            cwd=tmp_path,
            capture_output=True,
            text=True,
            timeout=300,
        )
        assert result.returncode == 0, result.stderr
        return result.stdout

    return run


@pytest.fixture
def add_distribution(tmp_path):
    """Lays a plugin out in `tmp_path` as pip would, with a real entry point, for `run_python` to discover."""

    def add(backend, source, *, distribution=None, module=None, folder=tmp_path):
        distribution = distribution or f"{backend}_kernels"
        metadata = folder / f"{distribution}-1.0.dist-info"
        metadata.mkdir(parents=True)
        (metadata / "METADATA").write_text(f"Metadata-Version: 2.1\nName: {distribution}\nVersion: 1.0\n")
        (metadata / "entry_points.txt").write_text(f"[kernel_core.backends]\n{backend} = {module or distribution}\n")
        (folder / f"{distribution}.py").write_text(textwrap.dedent(source))

    return add
