"""A torch that kernel-core cannot run on is refused at import, with both versions."""

import re
import tomllib
from pathlib import Path

import torch

import kernel_core as kc
from kernel_core._torch import NEEDED, OLDEST

ROOT = Path(__file__).parents[1]


def test_an_old_torch_and_one_that_lacks_a_function_are_named(run_python):
    code = """
        import sys, torch
        from unittest import mock

        def try_to_import():
            try:
                import kernel_core
            except ImportError as error:
                print(error)
            for name in [name for name in sys.modules if name.startswith("kernel_core")]:
                del sys.modules[name]

        with mock.patch("torch.__version__", "2.9.1+cpu"):
            try_to_import()
        del torch.compiler.is_dynamo_compiling, torch._C._is_any_autocast_enabled
        try_to_import()
    """
    old, lacking = run_python(code).splitlines()
    ours = f"kernel-core {kc.__version__} cannot run on torch"
    assert old.startswith(f"{ours} 2.9.1+cpu: it needs torch 2.11 or later")
    assert lacking.startswith(f"{ours} {torch.__version__}, which lacks torch._C._is_any_autocast_enabled")


def test_the_check_covers_every_private_function_that_has_no_fallback():
    source = (ROOT / "kernel_core/_torch.py").read_text()
    source = re.sub(r"(?s)def native_access.*?\ndef ", "", source[source.index("\n_check_torch()") :])
    source = source[: source.index("def inductor(")]  # which fails by itself when it is called, and is slow to import
    source = source.replace('"torch._dynamo" in sys.modules', "")
    source += (ROOT / "plugins/cpu_ref/kernel_core_cpu_ref/_tracing.py").read_text()
    needed = {f"{module}.{name}" for module, names in NEEDED.items() for name in names} | NEEDED.keys()
    used = {name for name in re.findall(r"\btorch(?:\.\w+)+", source) if re.search(r"\._[^_]", name)}
    assert {name for name in used - needed if not name.endswith("__")} == set()


def test_the_oldest_torch_is_the_one_that_pip_asks_for():
    dependencies = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]["dependencies"]
    assert "torch>={}.{}".format(*OLDEST) in dependencies
