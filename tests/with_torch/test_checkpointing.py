"""Recomputation runs in the scope of its forward pass, or raises."""

import contextlib
import gc
import weakref
from concurrent.futures import ThreadPoolExecutor
from functools import partial

import pytest
import torch
from torch.utils.checkpoint import checkpoint, create_selective_checkpoint_contexts

import kernel_core as kc


def times(factor):
    return kc.Kernel("softmax", lambda x: x * factor, name=f"times_{factor}", differentiable=True)


def scaling(factor):
    return kc.use(kernels=[times(factor)])


def block(x):
    """At 1, its gradient is twice the product of the forward pass's factor and the recomputation's."""
    return kc.ops.softmax(x).square()


class Recomputing(torch.autograd.Function):
    """A checkpoint as training frameworks write their own."""

    @staticmethod
    @torch.amp.custom_fwd(device_type="cpu")
    def forward(ctx, fn, x):
        ctx.fn = fn
        ctx.save_for_backward(x)
        return fn(x)

    @staticmethod
    def backward(ctx, gradient):
        x = ctx.saved_tensors[0].detach().requires_grad_()
        with torch.enable_grad():
            torch.autograd.backward(ctx.fn(x), gradient)
        return None, x.grad


WAYS = {
    "reentrant": partial(checkpoint, use_reentrant=True),
    "not reentrant": partial(checkpoint, use_reentrant=False),
    "a framework's": Recomputing.apply,
}
every_way = pytest.mark.parametrize("checkpointed", WAYS.values(), ids=WAYS)


@pytest.fixture
def x(add_backend):
    add_backend("acme", times(1))
    return torch.ones(1, requires_grad=True)


@every_way
@pytest.mark.parametrize("forward", [1, 2])
@pytest.mark.parametrize("backward", [1, 2, 3])
def test_the_scope_of_backward_is_of_no_account(checkpointed, forward, backward, x):
    scopes = {1: contextlib.nullcontext(), 2: scaling(2), 3: scaling(3)}
    for step in (1, 2):  # the second finds its plans cached
        with scopes[forward]:
            y = checkpointed(block, x)
        with scopes[backward]:
            y.backward()
            assert kc.ops.softmax(x) == backward
        assert x.grad == step * 2 * forward**2
    assert kc.ops.softmax(x) == 1


@every_way
def test_one_graph_holds_several_scopes_and_another_thread_runs_it(checkpointed, x):
    with scaling(2):
        y = checkpointed(block, x)
    y = y + kc.Module(checkpointed).load_forward([times(3)])(block, x) + checkpointed(block, x)
    with ThreadPoolExecutor(1) as pool:  # as autograd does for a GPU
        pool.submit(y.backward).result()
    assert x.grad == 8 + 18 + 2


@every_way
@pytest.mark.parametrize("inner", WAYS.values(), ids=WAYS)
@pytest.mark.filterwarnings("ignore:None of the inputs have requires_grad")
def test_checkpoints_and_scopes_nest(checkpointed, inner, x):
    def outer(x):
        with scaling(3):
            y = inner(block, x)
        return y + inner(block, x) + block(x)

    with scaling(2):
        y = checkpointed(outer, x)
    y.backward()
    assert x.grad == 18 + 8 + 8


def in_a_block(x):
    with kc.use(disable="cpu_simd"):
        return block(x)


def without_gradients(x):
    with torch.no_grad():
        factor = kc.ops.softmax(x)
    return (x * factor).square()


FUNCTIONS = {
    "enters a scope": in_a_block,
    "is decorated": kc.use(disable="cpu_simd")(block),
    "calls its op without gradients": without_gradients,
    "asks what would run": lambda x: (x * (2 if kc.explain("softmax", x).chosen.backend == "scope" else 1)).square(),
    "asks what could run": lambda x: (x * (1 if kc.has_kernel("softmax", "acme") else 2)).square(),
}


@every_way
@pytest.mark.parametrize("fn", FUNCTIONS.values(), ids=FUNCTIONS)
def test_the_outer_scope_holds_for_a_function_that(fn, checkpointed, x):
    with kc.use(kernels=[times(2)], disable="acme"):
        y = checkpointed(fn, x)
    y.backward()
    assert x.grad == 8


@every_way
@pytest.mark.filterwarnings("error:Dynamo does not know how to trace the builtin `torch")
def test_it_holds_for_a_compiled_function(checkpointed, x):
    def fn(x):
        with kc.use(disable="cpu_simd"):
            return (x * kc.ops.softmax(x.detach())).square()

    torch.compiler.reset()
    with scaling(2):
        y = checkpointed(torch.compile(fn, backend="aot_eager"), x)
    y.backward()
    assert x.grad == 8


def test_a_gradient_of_a_gradient_recomputes_in_it_again(x):
    with scaling(2):
        y = checkpoint(block, x, use_reentrant=False)
    (gradient,) = torch.autograd.grad(y, x, create_graph=True)
    assert (gradient, *torch.autograd.grad(gradient, x)) == (8, 8)


def test_other_saved_tensor_hooks_hide_no_checkpoint(x):
    def offloading(x):
        with torch.autograd.graph.save_on_cpu():
            y = kc.ops.softmax(x)
        return y.square()

    with scaling(2):
        y = checkpoint(offloading, x, use_reentrant=False)
    y.backward()
    assert x.grad == 8


def test_a_selective_checkpoint_keeps_it_too(x):
    """Its dispatch mode leaves every call to the reference, which the scope of `backward()` shuts out."""
    contexts = partial(create_selective_checkpoint_contexts, [torch.ops.aten.mm.default])
    y = checkpoint(lambda x: block(torch.cat([x, x.detach()]))[0], x, use_reentrant=False, context_fn=contexts)
    with kc.use(disable="cpu_ref"):
        y.backward()
    assert x.grad == 0.25


@every_way
def test_an_error_in_the_recomputation_leaves_no_scope_behind(checkpointed, x):
    factors = [2]
    with kc.use(kernels=[kc.Kernel("softmax", lambda x: x * factors.pop(), differentiable=True)]):
        y = checkpointed(in_a_block, x)
    with pytest.raises(IndexError):
        y.backward()
    assert kc.ops.softmax(x) == 1


@every_way
def test_a_scope_lives_as_long_as_its_graph(checkpointed, x):
    kernel = times(2)
    alive = weakref.ref(kernel.fn)
    with kc.use(kernels=[kernel]):
        y = checkpointed(block, x)
    del kernel
    gc.collect(1)
    y.backward()
    del y
    if alive():
        gc.collect()
    assert (x.grad, alive()) == (8, None)


@every_way
def test_the_processs_settings_must_be_the_same_in_both_passes(checkpointed, x):
    kernel = times(2)
    kc.configure(kernels=[kernel])
    same, changed = checkpointed(block, x), checkpointed(block, x)
    kc.configure(kernels=[kernel])
    same.backward()
    assert x.grad == 8
    kc.configure(kernels=[times(3)])
    with pytest.raises(kc.KernelCoreError, match=r"cannot recompute.*configure\(\) has changed"):
        changed.backward()


def test_a_reentrant_forward_pass_that_went_unseen_is_an_error(x):
    def inferring(x):
        with torch.inference_mode():
            factor = kc.ops.softmax(x.detach()).item()
        return (x * factor).square()

    for fn in (inferring, lambda x: block(x) if torch.is_grad_enabled() else x * 4):
        with scaling(2):
            y = checkpoint(fn, x, use_reentrant=True)
        with pytest.raises(kc.KernelCoreError, match=r"cannot recompute.*use_reentrant=False"):
            y.backward()


def test_a_function_without_a_ctx_recomputes_only_where_its_scope_is_certain(x):
    class Modern(torch.autograd.Function):
        forward = staticmethod(lambda fn, x: fn(x))
        backward = Recomputing.backward

        @staticmethod
        def setup_context(ctx, inputs, output):
            ctx.fn = inputs[0]
            ctx.save_for_backward(inputs[1])

    with scaling(2):
        outside, in_another = Modern.apply(block, x), Modern.apply(block, x)
        Modern.apply(block, x).backward()
    with pytest.raises(kc.KernelCoreError, match="Modern has run in another scope"):
        outside.backward()
    with scaling(3):
        Modern.apply(block, x).backward()
        with pytest.raises(kc.KernelCoreError, match="Modern has run in another scope"):
            in_another.backward()
    assert x.grad == 8 + 18


def test_a_forward_pass_before_the_first_scope_of_the_process(run_python):
    code = """
        import torch, kernel_core as kc
        from torch.utils.checkpoint import checkpoint
        x = torch.tensor([0.0, 1.0], requires_grad=True)
        block = lambda x: kc.ops.softmax(x)[0].square()
        (expected,) = torch.autograd.grad(block(x), x)
        y = sum(checkpoint(block, x, use_reentrant=each) for each in (False, True))
        with kc.use(kernels=[kc.Kernel("softmax", lambda x: x * 2, differentiable=True)]):
            y.backward()
        print(torch.allclose(x.grad, 2 * expected))
    """
    assert run_python(code) == "True\n"


@pytest.mark.parametrize("reentrant", [False, True])
@pytest.mark.parametrize("steering", ["none", "scope", "configure", "kernel_registry"])
@pytest.mark.filterwarnings("ignore:`gradient_checkpointing_enable` is deprecated")
def test_transformers_gets_the_gradients_that_it_has_without_checkpoints(reentrant, steering):
    transformers = pytest.importorskip("transformers")
    sizes = dict(vocab_size=50, hidden_size=32, intermediate_size=64, num_hidden_layers=2, num_attention_heads=4)
    model = transformers.LlamaForCausalLM(transformers.LlamaConfig(**sizes, use_cache=False))
    kernels = [kc.Kernel("gated_activation", lambda gate, up: gate.tanh() * up, differentiable=True)]
    kc.kernelize(model, kernel_registry=kernels if steering == "kernel_registry" else ())
    kc.configure(kernels=kernels if steering == "configure" else None)
    tokens = torch.arange(8)[None]
    # Without gradients it is fused, unless it has a kernel of its own: with the whole MLP where the layer is replayed.
    activations = ("gated_activation", "norm_linear", "mlp_block") if steering == "none" else ("gated_activation",)

    def gradients():
        model.train().zero_grad()
        with kc.trace() as trace:
            with kc.use(kernels=kernels) if steering == "scope" else contextlib.nullcontext():
                loss = model(tokens, labels=tokens).loss
            loss.backward()
        calls = sum(each.calls for each in trace.records if each.op in activations)
        return calls, [each.grad for each in model.parameters()]

    calls, expected = gradients()
    model.gradient_checkpointing_enable({"use_reentrant": reentrant})
    torch.testing.assert_close(gradients(), (2 * calls, expected))
    assert calls == 2
