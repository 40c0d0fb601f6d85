"""Real entry points in real processes. A process is slow to start, so each carries several scenarios."""

import json
import os

import pytest


def plugin(name, *, before="", options="", listing="return [kc.Kernel(op.name, softmax)]"):
    return f"""
import os, sys, time, torch
import kernel_core as kc
{before}
def softmax(x, dim=-1):
    return x.softmax(dim)

@kc.hookimpl
def provides_backend():
    return kc.Backend({name!r}, "cpu", {options})

@kc.hookimpl
def kernel_for_op(op):
    if op.name == "softmax":
        {listing}
"""


HALF_AN_OP = """
@kc.define_op("raises::twice")
def twice(x: torch.Tensor) -> torch.Tensor:
    return 2 * x
raise RuntimeError("no licence server")
"""

SURVEY = """
import json, warnings, torch
import kernel_core as kc

with warnings.catch_warnings(record=True) as caught, kc.trace() as trace:
    warnings.simplefilter("always")
    for width in (3, 4):
        assert kc.ops.softmax(torch.zeros(width)).sum() == 1
    found = [(each.name, each.reason, each.ops) for each in kc.backends()]
    assert all(each.available == (each.reason is None) for each in kc.backends())
try:
    kc.has_kernel("raises::twice")
except kc.UnknownOpError:
    print(json.dumps(dict(
        backends=found,
        warnings=[str(each.message) for each in caught if each.category is kc.PluginWarning],
        ran=[each.backend for each in trace.records],
        candidates=[each.id for each in kc.explain("softmax", torch.ones(3)).candidates if each.name],
    )))
"""


def test_a_broken_plugin_costs_only_itself(add_distribution, run_python, tmp_path):
    add_distribution("good", plugin("good", options="priority=20"))
    add_distribution("raises", plugin("raises", before=HALF_AN_OP))
    add_distribution("exits", "import sys; sys.exit('giving up')")
    add_distribution("missing", "", module="no_such_module")
    add_distribution("hookless", "")
    add_distribution("misnamed", plugin("other"))
    add_distribution("half", plugin("half", listing="yield kc.Kernel(op.name, softmax); raise OSError('disk')"))
    add_distribution("future", plugin("future", options="api_version=99"))
    add_distribution("vendor", plugin("vendor", options="vendor=0x8086"))
    add_distribution("binary", plugin("binary", before="import not_a_library"))
    (tmp_path / "not_a_library.so").write_bytes(b"damaged")
    causes = {
        "raises": "RuntimeError: no licence server",
        "exits": "giving up",
        "missing": "No module named 'no_such_module'",
        "hookless": "provides_backend",
        "misnamed": "its backend 'other'",
        "half": "OSError: disk",
        "future": "version 99, and this kernel-core has version 2",
        "vendor": "argument 'vendor'",
        "binary": "not_a_library.so",
    }

    seen = json.loads(run_python(SURVEY))

    assert seen["ran"] == ["good"]
    assert len(seen["warnings"]) == len(causes)
    backends = {name: (reason, ops) for name, reason, ops in seen["backends"]}
    assert backends["good"] == (None, ["softmax"])
    for name, cause in causes.items():
        assert cause in backends[name][0]
        assert backends[name][1] == []
        assert any(f"'{name}'" in warning and cause in warning for warning in seen["warnings"])
        assert not any(each.startswith(f"{name}/") for each in seen["candidates"])


@pytest.mark.parametrize("order", [("one", "two"), ("two", "one")])
def test_repeated_names_resolve_alike_in_any_path_order(add_distribution, run_python, tmp_path, order):
    for folder, rival in (("one", "first_rival"), ("two", "second_rival")):
        add_distribution("twice", plugin("twice"), folder=tmp_path / folder)
        source = plugin("shared", listing=f"return kc.Kernel(op.name, softmax, name={rival!r})")
        add_distribution("shared", source, distribution=rival, folder=tmp_path / folder)

    path = os.pathsep.join(str(tmp_path / folder) for folder in order * 2)
    seen = json.loads(run_python(SURVEY, PYTHONPATH=path))

    assert [name for name, *_ in seen["backends"]].count("twice") == 1
    assert seen["candidates"][:2] == ["shared/first_rival", "twice/softmax"]
    (warning,) = seen["warnings"]
    assert "first_rival and second_rival" in warning


def test_import_loads_nothing_and_eight_first_calls_share_one_discovery(add_distribution, run_python):
    listing = "print('listed'); time.sleep(0.05); return [kc.Kernel(op.name, softmax)]"
    add_distribution("slow", plugin("slow", before="print('imported'); time.sleep(0.1)", listing=listing))
    output = run_python("""
        import sys, threading, torch
        from concurrent.futures import ThreadPoolExecutor
        import kernel_core as kc

        heavy = ("kernel_core_", "slow_kernels", "triton", "transformers", "torch._dynamo")
        assert not [name for name in sys.modules if name.startswith(heavy)]

        from kernel_core._plugins import registry
        discover = registry.discover
        registry.discover = lambda: print("discovered") or discover()
        barrier = threading.Barrier(8)

        def first_call(n):
            x = torch.randn(n + 1)
            barrier.wait()
            with kc.trace() as trace:
                assert torch.equal(kc.ops.softmax(x), x.softmax(-1))
            return trace.records[0].backend

        print(*set(ThreadPoolExecutor(8).map(first_call, range(8))))
        assert not [name for name in sys.modules if name.startswith(heavy[2:])]
    """)
    assert output.split() == ["discovered", "imported", "listed", "slow"]


def test_a_child_forked_during_discovery_works(add_distribution, run_python):
    add_distribution("slow", plugin("slow", before="sys.modules['__main__'].importing.set(); time.sleep(0.3)"))
    output = run_python("""
        import os, signal, threading, torch
        from concurrent.futures import ThreadPoolExecutor
        import kernel_core as kc

        def served_by():
            with kc.trace() as trace:
                kc.ops.softmax(torch.ones(3))
            return trace.records[0].backend

        importing = threading.Event()
        first = ThreadPoolExecutor(1).submit(served_by)
        assert importing.wait(60)
        if not (child := os.fork()):
            signal.alarm(60)
            os._exit(ThreadPoolExecutor(1).submit(served_by).result() != "slow")
        print(os.waitpid(child, 0)[1], first.result())
    """)
    assert output.split() == ["0", "slow"]


def test_a_plugin_may_call_ops_while_it_is_imported(add_distribution, run_python):
    warm_up = "kc.ops.softmax(torch.ones(3))"
    add_distribution("by_user", plugin("by_user", before=warm_up, options="priority=60"))
    add_distribution("by_core", plugin("by_core", before=warm_up))
    output = run_python("""
        import torch, by_user_kernels
        import kernel_core as kc

        with kc.trace() as trace:
            kc.ops.softmax(torch.ones(3))
            kc.ops.softmax(torch.ones(3), backend="by_core")
        print(*[each.backend for each in trace.records])
    """)
    assert output.split() == ["by_user", "by_core"]


@pytest.mark.parametrize(
    "setting",
    [{"KERNEL_CORE_ONLY": "reference"}, {"KERNEL_CORE_DISABLE": "softmax=noisy; mine::twice=noisy"}],
    ids=["only the reference", "disabled for each op"],
)
def test_looking_for_the_reference_imports_no_plugin_that_is_shut_out(add_distribution, run_python, setting):
    add_distribution("noisy", plugin("noisy", before="print('imported')"))
    code = """
        import torch
        import kernel_core as kc

        @kc.define_op("mine::twice")
        def twice(x: torch.Tensor) -> torch.Tensor:
            return 2 * x

        with kc.trace() as trace:
            print(twice(kc.ops.softmax(torch.ones(1))).item())
        trace.save("profile.json")
    """
    assert run_python(code, **setting).split() == ["2.0"]


def test_the_torch_ops_exist_from_the_import_on(run_python):
    code = "import torch, kernel_core as kc; print(all(hasattr(torch.ops.kernel_core, op) for op in kc.ops.__all__))"
    assert run_python(code).strip() == "True"
