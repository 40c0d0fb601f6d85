"""An outsider declares an op with all that a built-in one has, and any backend may be the reference."""

from typing import Annotated

import pytest
import torch
from torch import Tensor

import kernel_core as kc
from kernel_core._ops.op import OPS
from kernel_core._ops.samples import Inputs
from kernel_core.testing import assert_conforms, assert_matches, assert_near, samples

X = torch.ones(2, 8)


def _outputs(given):
    if given["gain"].shape != given["x"].shape[-1:]:
        raise kc.ArgumentError("gain must have the width of x")
    return [(given["x"].shape, given["x"].dtype)]


def _check_data(given):
    if (given["gain"] < 0).any():
        raise kc.ArgumentError("gain is negative")


@kc.define_op(
    "declared::scale",
    body=False,
    outputs=_outputs,
    check_data=_check_data,
    slack=lambda given, dtype: 0.01 * given["x"].abs(),
    autocast=("lower", ["x"]),
    samples={"wide": lambda t: dict(x=t(3, 70), gain=t(70).abs().float()), "given": (X, X[0])},
)
def scale(x: Tensor, gain: Annotated[Tensor, (torch.float32, torch.bfloat16, torch.float64)]) -> Tensor:
    """`x * gain`."""


def times(x, gain):
    return (x * gain).to(x.dtype)


@pytest.fixture
def _defined(add_backend):
    add_backend("truth", kc.Kernel(scale, times, differentiable=True), reference=True, priority=0, device_type="any")
    add_backend("acme", kc.Kernel(scale, lambda x, gain: (x * gain + 0.005 * x).to(x.dtype), name="rough"))


@pytest.mark.usefixtures("_defined")
class TestAnOpWithoutABody:
    def test_its_checks_come_before_any_kernel(self):
        for arguments, message in [
            ((X, X[0, :4]), "declared::scale: gain must have the width"),
            ((X, X[0].half()), "argument 'gain': got float16"),
            ((X, -X[0]), "gain is negative"),
        ]:
            scale(X, X[0])
            with pytest.raises(kc.ArgumentError, match=message):
                scale(*arguments)

    def test_the_reference_backend_is_its_fallback_and_its_oracle(self):
        assert kc.explain(scale, X, torch.ones(8, requires_grad=True)).chosen.backend == "truth"
        assert_conforms("acme", dtypes=torch.float32, isolate=False)
        with pytest.raises(AssertionError, match="16 of 16 values are wrong"):
            assert_matches(scale, X * 1.02, X, X[0])

    def test_autocast_casts_the_arguments_that_it_names(self):
        with torch.autocast("cpu"):
            call = kc.explain(scale, X, X[0]).call
        assert (call["x"].dtype, call["gain"].dtype) == (torch.bfloat16, torch.float32)

    def test_it_compiles(self):
        compiled = torch.compile(lambda x: scale(x, x[0].detach(), backend="truth"), fullgraph=True, backend="eager")
        for x in (X * 2, (X * 2).requires_grad_()):
            assert compiled(x).eq(4).all()


def test_samples_are_drawn_in_the_dtype_under_test():
    assert [each["x"].dtype for _, each in samples(scale, torch.float16)] == [torch.float16] * 2


@pytest.mark.parametrize(
    ("options", "message"),
    [
        (dict(body=False), "'outputs': got None"),
        (dict(slack=0.1), "'slack': got float"),
        (dict(autocast=("lower", ["y"])), "'autocast': got 'y'"),
        (dict(autocast=("lower", "x")), "'autocast': got a tuple"),
    ],
)
def test_a_bad_option_is_named(options, message):
    def double(x: Tensor) -> Tensor:
        return x * 2

    with pytest.raises(kc.ArgumentError, match=message):
        kc.define_op("declared::double", **options)(double)


def test_the_reference_may_have_any_name(run_python, tmp_path):
    code = """
        import json, torch, kernel_core as kc, kernel_core_cpu_ref as ours
        from types import SimpleNamespace
        kc.unregister("cpu_ref")
        backend = kc.hookimpl(lambda: kc.Backend("plain", "any", priority=0, reference=True))
        kc.register(SimpleNamespace(provides_backend=backend, kernel_for_op=ours.kernel_for_op))

        @kc.define_op("mine::double")
        def double(x: torch.Tensor) -> torch.Tensor:
            return x * 2

        x = torch.ones(4)
        with kc.use(only="reference"):
            print(kc.explain("softmax", x).chosen.id, kc.explain(double, x, backend="plain").chosen.id)
        with kc.trace() as trace:
            kc.ops.softmax(x)
        trace.save("profile.json")
        print(*json.load(open("profile.json"))["backends"])
    """
    assert run_python(code).split() == ["plain/torch", "reference/definition", "cpu_simd", "plain"]


def test_nothing_is_near_a_nan_or_another_shape():
    assert_near(X.bfloat16(), X + 0.001, 0.002)
    for result, expected in [(X, X + 0.003), (X * torch.nan, X), (X * torch.nan, X * torch.nan), (X[0], X)]:
        with pytest.raises(AssertionError):
            assert_near(result, expected, 0.002)


@pytest.mark.parametrize(("name", "spared"), [(op.name, each) for op in OPS.values() for each in op.kept_for])
def test_no_gradient_depends_on_a_tensor_that_is_not_kept_for_it(name, spared):
    op = OPS[name]
    given = next(each for make in op.samples.values() if spared in (each := make(Inputs(torch.float64))))
    learning = [each for each, value in given.items() if torch.is_tensor(value) and each not in op.kept_for[spared]]

    def gradients(arguments):
        leaves = {each: arguments[each].clone().requires_grad_() for each in learning}
        result = getattr(kc.ops, name)(**arguments | leaves, backend="reference")
        return torch.autograd.grad(result, list(leaves.values()), Inputs(result.dtype)(*result.shape))

    torch.testing.assert_close(gradients(given | {spared: torch.zeros_like(given[spared])}), gradients(given))
