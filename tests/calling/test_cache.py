import weakref
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

import kernel_core as kc
from kernel_core import _cache
from kernel_core._calling import dispatch

# Few values for each trait, and calls that differ in one: a trait missing from the key then shows as a collision.
TRAITS = dict(
    rows=[0, 1, 2],
    width=[1, 4, 8],
    step=[1, 2],
    transposed=[False, True],
    start=[0, 1, 4, 16],
    dtype=[torch.float32, torch.float16, torch.bfloat16],
    requires_grad=[False, True],
    grad_mode=[False, True],
    weight=[None, torch.float32, torch.float16],
    scalar=[0.0, -0.0, 1, 1.0, 1e-6],
    form=["positional", "eps", "offset"],
)


def arguments(rows, width, step, transposed, start, dtype, requires_grad, grad_mode, weight, scalar, form):
    strides = (step, rows * step) if transposed else (width * step, step)
    x = torch.ones(64, dtype=dtype).as_strided((rows, width), strides, start).requires_grad_(requires_grad)
    weight = weight and torch.ones(width, dtype=weight)
    return ((x, weight, scalar), {}) if form == "positional" else ((), {form: scalar, "weight": weight, "x": x})


def kernel(name, **limits):
    return kc.Kernel("rms_norm", lambda x, weight=None, eps=1e-6, offset=0.0: (eps, offset), name=name, **limits)


@settings(max_examples=40, suppress_health_check=[HealthCheck.function_scoped_fixture])
@given(base=st.fixed_dictionaries({name: st.sampled_from(values) for name, values in TRAITS.items()}))
def test_a_cached_choice_equals_a_fresh_one_and_explains(add_backend, base):
    plugin = add_backend(
        "acme",
        kernel("a", alignment=64, contiguous=True),
        kernel("b", alignment=16, contiguous="last", dtypes=[torch.float32]),
        kernel("c", dtypes={"x": [torch.float16]}, accepts=lambda call: call["eps"] < 1),
        kernel("d", differentiable=True, accepts=lambda call: call["x"].shape == (2, 4)),
        kernel("e", differentiable=True, accepts=lambda call: call["x"].requires_grad and not call["offset"]),
        kernel("f", differentiable=True),
    )

    def outcome(traits, *, fresh):
        args, kwargs = arguments(**traits)
        if fresh:
            _cache.forget()
        with torch.set_grad_enabled(traits["grad_mode"]), kc.trace() as trace:
            received = kc.ops.rms_norm(*args, **kwargs)
            assert kc.explain("rms_norm", *args, **kwargs).chosen.name == trace.records[0].name
        return trace.records, repr(received)

    try:
        calls = [base | {name: value} for name, values in TRAITS.items() for value in values]
        cached = [outcome(each, fresh=False) for each in [base, *calls]][1:]
        assert cached == [outcome(each, fresh=True) for each in calls]
    finally:
        kc.unregister(plugin)


def test_hooks_run_on_a_miss_only(add_backend):
    asked = []
    add_backend("acme", kernel("k"), accepts=lambda kernel, call: asked.append(call["x"].shape))
    for size in (3, 3, 4, 3, 4):
        kc.ops.rms_norm(torch.randn(size))
    assert asked == [(3,), (4,)]


def test_a_call_that_differs_only_in_sizes_is_checked_and_chosen_for_again(add_backend):
    add_backend("acme", kernel("dense", contiguous=True, accepts=lambda call: call["x"].shape[0] < 3), kernel("other"))
    weight = torch.ones(4)
    with kc.trace() as trace:
        for x in (torch.ones(1, 4), torch.ones(3, 4), torch.ones(2, 4), torch.ones(2, 8)[:, ::2]):
            kc.ops.rms_norm(x, weight=weight)
    assert [(each.name, each.calls) for each in trace.records] == [("dense", 2), ("other", 2)]
    assert len(_cache.tables.templates) == 1
    with pytest.raises(kc.ArgumentError, match=r"^rms_norm: argument 'weight': got shape \[4\], expected \[5\]"):
        kc.ops.rms_norm(torch.ones(2, 5), weight=weight)


def test_a_cached_call_does_not_excuse_an_equal_value_of_the_wrong_type():
    x = torch.ones(2, 2)
    kc.ops.softmax(x, 1)
    for dim in (True, 1.0):
        with pytest.raises(kc.ArgumentError, match="'dim'"):
            kc.ops.softmax(x, dim)


def test_the_cache_is_bounded_and_keeps_no_tensor_alive(add_backend):
    add_backend("acme", kernel("k"))
    x, most = torch.ones(1), 0
    for size in range(_cache.LIMIT + 100):
        kc.ops.rms_norm(x.expand(size))
        most = max(most, len(_cache.tables.plans))
    assert 0 < most <= _cache.LIMIT
    kc.ops.rms_norm(x, weight=x, eps=1, backend="acme")
    assert 0 < len(_cache.tables.templates) < 10
    alive = weakref.ref(x)
    del x
    assert alive() is None


@pytest.mark.parametrize("dtype", [torch.int4, torch.int1, torch.int7, torch.uint4, torch.bits8])
def test_a_narrow_dtype_is_not_taken_for_the_byte_that_holds_it(dtype):
    a, b, target = torch.ones(2, 8), torch.ones(8, 8, dtype=torch.int8), torch.ones(2, dtype=torch.uint8)
    kc.ops.quantized_matmul(a, b), kc.ops.cross_entropy(a, target), kc.ops.cross_entropy(a, target.char())
    for columns in (8, 5):  # a hit, and a miss that differs only in sizes
        with pytest.raises(kc.ArgumentError, match="argument 'b'"):
            kc.ops.quantized_matmul(a, b[:, :columns].view(dtype))
    with pytest.raises(kc.ArgumentError, match="argument 'target'"):
        kc.ops.cross_entropy(a, target.view(dtype))


def test_a_choice_that_no_size_can_change_is_kept_and_each_call_is_still_its_own(add_backend, monkeypatch):
    def picky(x, weight=None):
        if x.shape[1] == 3:
            raise kc.KernelUnavailable("not three")
        if x.shape[1] == 5:
            raise OverflowError
        return x.clone()

    add_backend("acme", kc.Kernel("rms_norm", picky))
    asked, select, weight = [], dispatch.select, torch.ones(4)
    monkeypatch.setattr(dispatch, "select", lambda request: asked.append(request) or select(request))
    for rows in (1, 2, 4, 6):
        assert kc.ops.rms_norm(weight=weight, x=torch.full((2, rows, 4), 7.0)).eq(7).all()
    assert len(asked) == 1
    with pytest.raises(kc.ArgumentError, match=r"'weight': got shape \[4\], expected \[9\]"):
        kc.ops.rms_norm(weight=weight, x=torch.ones(2, 2, 9))
    for _ in ("a miss", "a hit"):
        with pytest.raises(OverflowError) as raised:
            kc.ops.rms_norm(weight=weight, x=torch.ones(5, 2, 4).transpose(0, 1))
        (note,) = raised.value.__notes__
        assert "x=float32[2, 5, 4] strides [4, 8, 1], weight=float32[4]" in note
        assert raised.traceback[-1].name == "picky"
    results = [kc.ops.rms_norm(weight=weight, x=torch.full((2, rows, 4), 7.0)).max() for rows in (3, 7, 3)]
    assert results == pytest.approx([1, 7, 1])


def test_a_kernel_that_becomes_unavailable_on_a_cached_call_gives_way(add_backend):
    answers = [torch.zeros(2)]

    def once(x):
        if not answers:
            raise kc.KernelUnavailable("gone")
        return answers.pop()

    add_backend("acme", kc.Kernel("softmax", once))
    assert [kc.ops.softmax(torch.ones(2)).tolist() for _ in range(3)] == [[0, 0], [0.5, 0.5], [0.5, 0.5]]


def test_a_state_that_another_thread_has_passed_is_looked_at_again():
    x, weight = torch.ones(2, 8), torch.ones(4, 8)

    def under_autocast():
        with torch.autocast("cpu"):
            return kc.ops.linear(x, weight).dtype

    with ThreadPoolExecutor(1) as pool:
        for _ in range(2):
            assert (kc.ops.linear(x, weight).dtype, pool.submit(under_autocast).result()) == (x.dtype, torch.bfloat16)


def test_a_first_call_imports_only_what_it_needs_and_leaves_the_collector_as_it_was(run_python):
    code = """
        import gc, sys, torch
        import kernel_core as kc
        kc.ops.rms_norm(torch.ones(4))
        late = ("_profiles", "_measure", "_models", "_layers", "_tables", "_cli", "testing", "_calling.trace")
        print(gc.isenabled(), [each for each in late if f"kernel_core.{each}" in sys.modules])
    """
    assert run_python(code) == "True []\n"
