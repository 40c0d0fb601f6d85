from itertools import permutations

import pytest
import torch

import kernel_core as kc

X = torch.ones(3)


def kernel(name, **options):
    return kc.Kernel("softmax", lambda x: x.softmax(-1), name=name, **options)


def order(x=X, **options):
    return [each.id for each in kc.explain("softmax", x, **options).candidates if each.name]


@pytest.fixture(autouse=True)
def _no_optimized_backend():
    kc.configure(disable=["cpu_simd"])


@pytest.mark.parametrize("installed", list(permutations("abc")))
def test_backend_priority_then_kernel_priority_then_names_and_never_install_order(add_backend, ran, installed):
    backends = {
        "a": (20, [kernel("z"), kernel("y")]),
        "b": (20, [kernel("fast", priority=99), kernel("x")]),
        "c": (30, [kernel("slow", priority=-5)]),
    }
    for name in installed:
        add_backend(name, *backends[name][1], priority=backends[name][0])
    assert order() == ["c/slow", "b/fast", "a/y", "a/z", "b/x", "cpu_ref/torch"]
    assert ran(kc.ops.softmax, X) == ["c/slow"]


def test_scoped_kernels_outrank_preferences_which_outrank_priorities(add_backend):
    add_backend("high", kernel("k"), priority=90)
    add_backend("low", kernel("one"), kernel("two"), priority=1)
    with kc.use(kernels=[kernel("mine", priority=-9)], prefer=["low/two", "cpu_ref"]):
        assert order() == ["scope/mine", "low/two", "cpu_ref/torch", "high/k", "low/one"]


def test_backend_takes_a_name_an_id_a_list_in_order_or_cpu(add_backend):
    add_backend("high", kernel("k"), priority=90)
    add_backend("low", kernel("one"), kernel("two"), priority=1)
    assert order(backend="low") == ["low/one", "low/two"]
    assert order(backend="low/two") == ["low/two"]
    assert order(backend=["cpu_ref", "low/two", "high"]) == ["cpu_ref/torch", "low/two", "high/k"]
    assert order(backend="cpu") == order()


def test_a_device_type_that_no_plugin_knows_gets_the_reference(add_backend):
    add_backend("acme", kernel("k"))
    why = kc.explain("softmax", kc.TensorSpec([3], device="hpu"))
    assert (why.chosen.id, why.fallback) == ("cpu_ref/torch", None)


def test_the_vendor_decides_between_backends_for_one_device_type(add_backend):
    add_backend("red", kernel("k"), device_type="xpu", vendor="red")
    add_backend("green", kernel("k"), device_type="xpu", vendor="green")
    assert order(assume=kc.Device("xpu", vendor="red", capability=(9, 0))) == ["red/k", "cpu_ref/torch"]


def test_each_device_is_ranked_by_its_own_description(add_backend):
    def describe(device):
        return kc.Device("xpu", device.index, capability=(8 + device.index, 0))

    add_backend("acme", kernel("new", capability=((9, 0), None)), device_type="xpu", describe_device=describe)
    chosen = [kc.explain("softmax", kc.TensorSpec([3], device=f"xpu:{n}")).chosen.backend for n in (0, 1, 0)]
    assert chosen == ["cpu_ref", "acme", "cpu_ref"]
