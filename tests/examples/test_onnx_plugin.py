import ast
import importlib
import json
import sys
from concurrent.futures import ThreadPoolExecutor
from importlib.util import find_spec

import pytest
import torch

import kernel_core as kc
from kernel_core.testing import assert_matches
from tests.clean_environment import ROOT, CleanEnvironment

PROJECT = ROOT / "examples/onnx_plugin"
OPS = ["layer_norm", "rms_norm", "softmax"]

pytestmark = [
    pytest.mark.slow,
    pytest.mark.skipif(not (find_spec("onnx") and find_spec("onnxruntime")), reason="needs ONNX Runtime"),
]


@pytest.fixture
def plugin(monkeypatch):
    monkeypatch.syspath_prepend(PROJECT)
    module = importlib.import_module("kernel_core_onnx")
    kc.register(module)
    yield module
    kc.unregister(module)


def test_it_installs_is_discovered_and_conforms(tmp_path):
    environment = CleanEnvironment(tmp_path)
    environment.install(ROOT, ROOT / "plugins/cpu_ref", PROJECT)
    listed = json.loads(environment.run("kernel-core", "backends", "--json"))["backends"]
    assert [(each["version"], each["ops"]) for each in listed if each["name"] == "onnx"] == [("0.1.0", OPS)]
    tests = PROJECT / "tests/test_onnx_backend.py"
    assert "1 passed" in environment.run("python", "-m", "pytest", "-p", "no:cacheprovider", tests)


@pytest.mark.usefixtures("plugin")
@pytest.mark.parametrize("op", OPS)
def test_it_serves_what_the_engine_can_and_declines_the_rest(op, ran):
    call = getattr(kc.ops, op)
    assert ran(call, torch.randn(40, 3, dtype=torch.bfloat16).T) == ["onnx/cpu"]
    for x in (torch.ones(3, 0), torch.ones(3, dtype=torch.float64), torch.ones(3, requires_grad=True)):
        assert ran(call, x) != ["onnx/cpu"]


@pytest.mark.usefixtures("plugin")
def test_threads_share_a_session():
    weight = torch.nn.Parameter(torch.randn(512))
    inputs = [torch.randn(rows, 512) for rows in range(1, 65)]
    norm = torch.no_grad()(lambda x: kc.ops.rms_norm(x, weight, backend="onnx"))
    with ThreadPoolExecutor(4) as pool:
        for x, result in zip(inputs, pool.map(norm, inputs), strict=True):
            assert_matches("rms_norm", result, x, weight)


@pytest.mark.usefixtures("plugin")
def test_without_the_engine_it_is_unavailable_and_says_what_to_install(monkeypatch, ran):
    monkeypatch.delitem(sys.modules, "kernel_core_onnx._engine", raising=False)
    monkeypatch.setitem(sys.modules, "onnxruntime", None)
    assert ran(kc.ops.softmax, torch.ones(3)) != ["onnx/cpu"]
    with pytest.raises(kc.BackendError, match="install onnx and onnxruntime"):
        kc.ops.softmax(torch.ones(3), backend="onnx")


def test_it_uses_only_the_public_api():
    nodes = [node for path in PROJECT.glob("kernel_core_onnx/*.py") for node in ast.walk(ast.parse(path.read_text()))]
    used = {node.attr for node in nodes if isinstance(node, ast.Attribute) and ast.unparse(node.value) == "kc"}
    imports = {ast.unparse(node) for node in nodes if isinstance(node, ast.Import | ast.ImportFrom)}
    assert {"Backend", "Kernel"} <= used <= set(kc.__all__)
    assert {line for line in imports if "kernel_core" in line} == {"import kernel_core as kc"}
