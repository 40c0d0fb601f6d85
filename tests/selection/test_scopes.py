import asyncio
import inspect
import sys
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

import kernel_core as kc

X = torch.ones(2, 8)


def marked(value, op="rms_norm", **limits):
    """A kernel whose result says that it ran."""
    result = torch.full((), float(value))
    return kc.Kernel(op, lambda x: result, name=f"k{value}", **limits)


def mark():
    return kc.ops.rms_norm(X).flatten()[0].round().item()


def chosen(op="rms_norm"):
    return kc.explain(op, X).chosen.backend


def test_scoped_kernels_rank_first_and_nest():
    with kc.use(kernels=[marked(2)], prefer=["cpu_ref"]):
        assert (mark(), chosen()) == (2, "scope")
        with kc.use(kernels=[marked(3, priority=-5)]):
            assert mark() == 3
        assert mark() == 2
    assert mark() == 1


def test_a_scoped_kernel_that_declines_falls_through():
    with kc.use(kernels=[marked(2)]), kc.use(kernels=[marked(3, dtypes=[torch.float16])]):
        assert mark() == 2
    with kc.use(kernels=[marked(3, dtypes=[torch.float16])]):
        assert chosen() == "cpu_simd"


def test_a_scope_is_restored_after_an_error():
    with pytest.raises(ZeroDivisionError), kc.use(kernels=[marked(2)]):
        _ = 1 / 0
    assert mark() == 1


def test_prefer_disable_and_only(add_backend):
    add_backend("acme", marked(2), marked(3, "softmax"))
    assert chosen() == "acme"
    with kc.use(prefer=["cpu_ref", "cpu_simd"]):
        assert chosen() == "cpu_ref"
        with kc.use(prefer="CPU-SIMD"):
            assert chosen() == "cpu_simd"
    with kc.use(disable=["acme"]):
        assert chosen() == "cpu_simd"
        with kc.use(disable=["cpu_simd"], prefer=["acme"]):
            assert chosen() == "cpu_ref"
    with kc.use(only=["cpu_ref"]):
        add_backend("later", marked(4), priority=99)
        assert chosen() == "cpu_ref"
        with kc.use(only=["acme"]):
            assert chosen() == "acme"


def test_settings_by_op_and_by_kernel_id(add_backend, ran):
    add_backend("acme", marked(2), marked(3, "softmax"))
    for settings in ({"disable": {"rms_norm": "acme"}}, {"only": {"rms_norm": ["cpu_simd"]}}):
        with kc.use(**settings):
            assert (chosen(), chosen("softmax")) == ("cpu_simd", "acme")
    for setting in ("prefer", "only"):
        with kc.use(**{setting: ["cpu_simd/portable"]}):
            assert ran(kc.ops.rms_norm, X) == ["cpu_simd/portable"]
    with kc.use(disable=["acme/k2"]):
        assert (chosen(), chosen("softmax")) == ("cpu_simd", "acme")


def test_only_leaves_scoped_kernels_in_and_disable_removes_them():
    with kc.use(kernels=[marked(2)], only=["cpu_ref"]):
        assert mark() == 2
        with kc.use(disable=["scope"]):
            assert chosen() == "cpu_ref"


def test_a_named_backend_cannot_escape_a_scope():
    with kc.use(disable=["cpu_simd"]), pytest.raises(kc.NoKernelError, match=r"cpu_simd +disabled"):
        kc.ops.rms_norm(X, backend="cpu_simd")


def test_strict_refuses_a_fallback_but_not_a_reference_that_was_asked_for():
    wide = X.double()
    kc.ops.rms_norm(wide)
    with kc.use(strict=True):
        with pytest.raises(kc.NoKernelError, match=r"(?s)float64.*strict"):
            kc.ops.rms_norm(wide)
        kc.ops.rms_norm(wide, backend="cpu_ref")
        kc.ops.rms_norm(wide.to("meta"))
        for settings in ({"strict": False}, {"prefer": "cpu_ref"}, {"only": "cpu_ref"}, {"disable": "cpu_simd"}):
            with kc.use(**settings):
                kc.ops.rms_norm(wide)
        with kc.use(only=["cpu_simd", "cpu_ref"]), pytest.raises(kc.NoKernelError):
            kc.ops.rms_norm(wide)


@pytest.mark.parametrize(
    ("settings", "error", "message"),
    [
        ({"prefer": ["cpu_smid"]}, kc.BackendError, "Did you mean 'cpu_simd'"),
        ({"only": "cpu_simd/portible"}, kc.BackendError, "Did you mean 'cpu_simd/portable'"),
        ({"disable": {"rmsnorm": ["cpu_simd"]}}, kc.UnknownOpError, "Did you mean 'rms_norm'"),
        ({"prefer": [3]}, kc.ArgumentError, "'prefer': got int 3"),
        ({"strict": "yes"}, kc.ArgumentError, "'strict'"),
        ({"kernels": [torch.relu]}, kc.ArgumentError, "Kernel"),
        ({"kernels": [kc.Kernel("rms_nrom", abs)]}, kc.UnknownOpError, "Did you mean 'rms_norm'"),
        ({"kernels": [kc.Kernel("rms_norm", lambda a: a)]}, kc.ArgumentError, "unknown parameter 'a'"),
    ],
)
@pytest.mark.parametrize("apply", [kc.use, kc.configure])
def test_bad_settings_are_refused_and_change_nothing(apply, settings, error, message):
    with pytest.raises(error, match=message):
        apply(**settings)
    assert chosen() == "cpu_simd"


def test_configure_reaches_every_thread_and_keeps_what_is_left_out():
    kc.configure(only=["cpu_ref"])
    kc.configure(strict=True)
    with ThreadPoolExecutor(1) as pool:
        assert pool.submit(chosen).result() == "cpu_ref"
    assert {b.name: b.reason for b in kc.backends()}["cpu_simd"] == "shut out by configure(only=...)"
    kc.configure(only=None, kernels=[marked(2)])
    assert mark() == 2
    kc.configure()
    assert chosen() == "cpu_simd"


def test_tasks_inherit_a_scope_and_threads_do_not():
    async def in_task():
        return mark()

    async def main():
        with kc.use(kernels=[marked(2)]):
            task = asyncio.create_task(in_task())
        return await task

    assert asyncio.run(main()) == 2
    with kc.use(kernels=[marked(2)]), ThreadPoolExecutor(1) as pool:
        assert pool.submit(mark).result() == 1


def test_use_decorates():
    @kc.use(kernels=[marked(2)])
    def marks(depth):
        """Doc."""
        return [mark(), *(marks(depth - 1) if depth else [])]

    assert (marks(1), mark(), marks.__doc__) == ([2, 2], 1, "Doc.")


def test_blocks_that_end_out_of_order_remove_their_own_layer():
    def suspended():
        with kc.use(kernels=[marked(2)]):
            yield

    generator = suspended()
    next(generator)
    with kc.use(kernels=[marked(3)]):
        generator.close()
        assert mark() == 3
    assert mark() == 1


def test_entering_scopes_and_calling_loaded_methods_keeps_the_cache(add_backend):
    asked = []
    add_backend("acme", marked(2), accepts=lambda kernel, call: asked.append(call))

    def unused(x):
        return x

    for _ in range(5):
        mark()
        with kc.use(disable=["cpu_simd"], kernels=[kc.Kernel("softmax", unused)]):
            mark()
        kc.Module(mark).load_forward([kc.Kernel("softmax", unused)])()
    assert len(asked) == 3


def test_threads_and_tasks_keep_their_own_kernels_while_plugins_come_and_go(add_backend):
    calls, done, changes = 12_500, threading.Event(), []
    plugin = add_backend("visitor", marked(-1), marked(-1, "softmax"))
    steady = marked(7, "softmax")
    add_backend("steady", steady, priority=1)

    def churn():
        while not done.wait(0.002):
            kc.unregister(plugin)
            kc.register(plugin)
            changes.append(1)

    def in_thread(value):
        with kc.use(kernels=[marked(value)], only={"softmax": "steady"}):
            return {(kc.ops.rms_norm(X).item(), kc.ops.softmax(X).item()) for _ in range(calls // 2)}

    async def in_task(value):
        seen = set()
        with kc.use(kernels=[marked(value)]):
            for call in range(calls):
                seen.add(kc.ops.rms_norm(X).item())
                if call % 10 == 0:
                    await asyncio.sleep(0)
        return seen

    async def tasks():
        return await asyncio.gather(*map(in_task, range(20, 24)))

    interval = sys.getswitchinterval()
    sys.setswitchinterval(1e-4)
    with ThreadPoolExecutor(5) as pool:
        churning = pool.submit(churn)
        try:
            threads = pool.map(in_thread, range(10, 14))
            assert asyncio.run(tasks()) == [{20}, {21}, {22}, {23}]
            assert list(threads) == [{(value, 7)} for value in range(10, 14)]
        finally:
            done.set()
            sys.setswitchinterval(interval)
        churning.result()
    assert changes
    kc.unregister(plugin)
    assert mark() == 1


def test_a_decorated_function_keeps_its_kind():
    scope = kc.use(kernels=[marked(2)])

    class Model:
        static = scope(staticmethod(mark))
        of_class = scope(classmethod(lambda cls: (cls, mark())))

        @scope
        async def stream(self):
            yield mark()

    async def marks():
        return [(inside, mark()) async for inside in Model().stream()]

    assert inspect.isasyncgenfunction(Model.stream)
    assert (Model().static(), Model().of_class(), asyncio.run(marks())) == (2, (Model, 2), [(2, 1)])
    with pytest.raises(kc.ArgumentError, match="got the class Model, expected a function"):
        scope(Model)
