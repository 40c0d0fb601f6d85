import json

import pytest

from tests.clean_environment import ROOT, clean_environment  # noqa: F401

pytestmark = pytest.mark.slow

PYPROJECT = """
[build-system]
requires = ["setuptools"]
build-backend = "setuptools.build_meta"

[project]
name = "acme-kernels"
version = "2.5"
dependencies = ["kernel-core"]

[project.entry-points."kernel_core.backends"]
acme = "acme_kernels"
"""

PLUGIN = """
import torch
import kernel_core as kc

def tiled(x, weight=None, eps=1e-6):
    return x * (x.square().mean(-1, keepdim=True) + eps).rsqrt() * (1 if weight is None else weight)

@kc.hookimpl
def provides_backend():
    return kc.Backend("acme", device_type="cpu")

@kc.hookimpl
def kernel_for_op(op):
    if op.name == "rms_norm":
        return [kc.Kernel("rms_norm", tiled, dtypes=[torch.float32], contiguous=True)]

@kc.hookimpl
def accepts_inputs(kernel, call):
    if call["x"].shape[-1] % 8:
        return "last dimension is not a multiple of 8"
"""

CALLER = """
import json, sys, torch
import kernel_core as kc

assert kc.__file__.startswith(sys.prefix)
seen = {"backends": {each.name: each.version for each in kc.backends()}}
try:
    with kc.trace() as trace:
        for width in (16, 12):
            x, w = torch.randn(3, width), torch.randn(width)
            torch.testing.assert_close(kc.ops.rms_norm(x, w), torch.rms_norm(x, [width], w, 1e-6))
    seen["ran"] = [(each.backend, each.calls, each.fallback) for each in trace.records]
except kc.NoKernelError as error:
    seen["error"] = str(error)
print(json.dumps(seen))
"""


def test_the_same_code_follows_what_pip_installs_and_uninstalls(clean_environment, tmp_path):  # noqa: F811
    (tmp_path / "pyproject.toml").write_text(PYPROJECT)
    (tmp_path / "acme_kernels.py").write_text(PLUGIN)

    clean_environment.install(ROOT)
    alone = json.loads(clean_environment.python(CALLER))
    assert alone["backends"] == {}
    assert "Install the reference backend, kernel-core-cpu-ref" in alone["error"]

    clean_environment.install(ROOT / "plugins/cpu_ref", tmp_path)
    installed = json.loads(clean_environment.python(CALLER))
    assert installed["backends"].keys() == {"acme", "cpu_ref"}
    assert installed["backends"]["acme"] == "2.5"
    assert installed["ran"] == [["acme", 1, None], ["cpu_ref", 1, "acme/tiled: last dimension is not a multiple of 8"]]

    clean_environment.uninstall("acme-kernels")
    removed = json.loads(clean_environment.python(CALLER))
    assert removed["backends"].keys() == {"cpu_ref"}
    assert removed["ran"] == [["cpu_ref", 2, None]]
