from collections.abc import Sequence
from typing import Literal

import numpy as np
import pytest
import torch
from torch import Tensor

import kernel_core as kc
from kernel_core.testing import assert_matches, samples

X = torch.linspace(-2, 2, 8)


@kc.define_op("demo::swish", samples=[(X,), dict(x=X[::2], beta=2.0)], tolerance=(1e-3, 1e-3))
def swish(x: Tensor, beta: float = 1.0) -> Tensor:
    """x times sigmoid(beta x)."""
    return x * torch.sigmoid(beta * x)


def test_the_body_is_the_reference(ran):
    torch.testing.assert_close(swish(X), torch.nn.functional.silu(X))
    assert (swish.__name__, swish.__doc__) == ("swish", "x times sigmoid(beta x).")
    for backend in (None, "cpu", "cpu_ref", "reference"):
        with kc.use(strict=True, only=["cpu_simd", "cpu_ref"]):
            assert ran(swish, X, backend=backend) == ["reference/definition"]
    assert getattr(kc.ops, "demo::swish") is kc.get_kernel("demo::swish") is swish


def test_it_gets_plugins_ranking_scopes_explain_and_arrays(add_backend, ran):
    add_backend("acme", kc.Kernel("demo::swish", lambda x: torch.nn.functional.silu(x), name="fast"))
    assert ran(swish, X) == ran(swish, X.numpy()) == ["acme/fast"]
    assert isinstance(swish(X.numpy()), np.ndarray)
    assert "does not take 'beta'" in kc.explain(swish, X, beta=2).fallback
    assert ran(swish, X.clone().requires_grad_()) == ["reference/definition"]
    assert "demo::swish" in {b.name: b.ops for b in kc.backends()}["acme"]
    with kc.use(kernels=[kc.Kernel(swish, lambda x: -x)]):
        assert torch.equal(swish(X), -X)
    with kc.use(strict=True), pytest.raises(kc.NoKernelError):
        swish(X, 2.0)


def test_arguments_are_checked_from_the_annotations():
    @kc.define_op("demo::mix")
    def mix(
        parts: Sequence[Tensor],
        dims: tuple[int, ...],
        how: Literal["sum", "max"] = "sum",
        *,
        bias: "Tensor | None" = None,
    ) -> tuple[Tensor, Tensor]:
        joined = torch.stack(list(parts))
        return joined.sum(dims) if how == "sum" else joined.amax(dims), joined

    assert mix([X.numpy(), X], [0], "max")[0].tolist() == X.tolist()
    for args, message in [(([X], [0.5]), "'dims': got float"), ((X, [0]), "'parts'"), (([X], [0], "min"), "'how'")]:
        with pytest.raises(kc.ArgumentError, match=f"demo::mix: argument {message}"):
            mix(*args)


def test_samples_and_tolerance_serve_the_oracle():
    made = dict(samples(swish, torch.float16))
    assert [each["x"].stride() for each in made.values()] == [(1,), (2,)]
    assert made["sample 2"]["x"].dtype == torch.float16
    assert_matches(swish, swish(X) + 5e-4, X)
    with pytest.raises(AssertionError, match="values are wrong"):
        assert_matches(swish, swish(X) + 1e-2, X)


def test_a_write_through_a_pointer_is_known_to_autograd():
    @kc.define_op("demo::clear", mutates=["cache"])
    def clear(cache: Tensor) -> None:
        cache.zero_()

    cache, weight = torch.ones(3), torch.ones(3, requires_grad=True)
    loss = (cache * weight).sum()
    with kc.use(kernels=[kc.Kernel(clear, lambda cache: cache.numpy().fill(0))]):
        clear(cache)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        loss.backward()


def test_under_autocast_kernels_run_only_if_the_op_declares_its_rule(ran):
    def body(a: Tensor, b: Tensor) -> Tensor:
        return a @ b

    for rule, expected in [(None, "reference/definition"), ("lower", "scope/body")]:
        product = kc.define_op("demo::product", autocast=rule)(body)
        with kc.use(kernels=[kc.Kernel(product, body)]), torch.autocast("cpu"):
            assert (ran(product, X, X), product(X, X).dtype) == ([expected], torch.bfloat16)


def unannotated(x) -> Tensor: ...
def no_result(x: Tensor): ...
def variadic(*x: Tensor) -> Tensor: ...
def reserved(x: Tensor, backend: str) -> Tensor: ...
def fine(x: Tensor) -> Tensor: ...


@pytest.mark.parametrize(
    ("name", "body", "options", "message"),
    [
        ("swish", fine, {}, "namespace::name"),
        ("demo::swish", fine, {}, "already defined"),
        ("demo::bad", unannotated, {}, "parameter 'x' must be annotated"),
        ("demo::bad", no_result, {}, "annotate the result"),
        ("demo::bad", variadic, {}, "must be a named one"),
        ("demo::bad", reserved, {}, "none of backend"),
        ("demo::bad", fine, {"mutates": ["y"]}, "'mutates': got 'y'"),
        ("demo::bad", fine, {"tolerance": "tight"}, "'tolerance'"),
        ("demo::bad", fine, {"samples": 3}, "'samples'"),
    ],
)
def test_a_bad_definition_is_refused(name, body, options, message):
    with pytest.raises(kc.ArgumentError, match=message):
        kc.define_op(name, **options)(body)
    assert not hasattr(kc.ops, "demo::bad")


def test_a_plugins_op_is_found_by_name(add_distribution, run_python):
    add_distribution(
        "acme",
        """
        import torch, kernel_core as kc

        @kc.define_op("acme::twice")
        def twice(x: torch.Tensor) -> torch.Tensor:
            return 2 * x

        provides_backend = kc.hookimpl(lambda: kc.Backend("acme", "cpu"))
        kernel_for_op = kc.hookimpl(lambda op: [kc.Kernel("acme::twice", lambda x: x + x, name="add")])
        """,
    )
    code = """
        import torch, kernel_core as kc
        print(kc.get_kernel("acme::twice")(torch.ones(1)).item(), kc.explain("acme::twice", torch.ones(1)).chosen.id)
        """
    assert run_python(code).split() == ["2.0", "acme/add"]


def test_a_rule_that_could_not_cast_a_list_is_refused_and_so_is_a_bad_mutates():
    def project(parts: list[Tensor], weight: Tensor) -> Tensor:
        return torch.cat(parts) @ weight

    with pytest.raises(kc.ArgumentError, match="'parts' cannot be cast"):
        kc.define_op("demo::project", autocast="lower")(project)
    with pytest.raises(kc.ArgumentError, match="'mutates': got bool"):
        kc.define_op("demo::project", mutates=True)
    with torch.autocast("cpu"):
        assert kc.define_op("demo::project", mutates=None)(project)([X[None]], X[:, None]).dtype == torch.bfloat16
