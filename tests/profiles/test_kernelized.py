"""A kernelized model chooses between fused blocks and ordinary ops, and a profile must hold across that choice too."""

import pytest
import torch

import kernel_core as kc
from kernel_core._selection.process import find_op
from kernel_core._selection.ranking import reference_kernel

BLOCKS = ("attention_block", "mlp_block")
pytestmark = pytest.mark.filterwarnings("error::kernel_core.ProfileWarning")


def kernels(*ops, name="k", wrap=lambda fn: fn):
    return [kc.Kernel(op, wrap(reference_kernel(find_op(op)).kernel.fn), name=name) for op in ops]


@pytest.fixture
def served():
    """Runs a small Llama on so many tokens, and gives the backend that served each op."""
    transformers = pytest.importorskip("transformers")
    sizes = dict(hidden_size=32, intermediate_size=64, num_hidden_layers=1, num_attention_heads=4, vocab_size=50)
    model = kc.kernelize(transformers.LlamaForCausalLM(transformers.LlamaConfig(**sizes)).eval())

    def run(tokens=3):
        with torch.no_grad(), kc.trace() as trace:
            model(torch.arange(tokens)[None])
        return {each.op: each.backend for each in trace.records}

    return run


@pytest.mark.parametrize("strict", [False, True])
@pytest.mark.parametrize("fused", [False, True])
def test_a_new_plugin_does_not_change_the_pinned_form(fused, strict, served, add_backend, pin, path):
    add_backend("acme", *kernels("rms_norm", *(BLOCKS if fused else ())))
    before = served(), served(20)
    assert ("mlp_block" in before[0]) == fused
    pin(served)
    add_backend("newcomer", *kernels("rms_norm", *(() if fused else BLOCKS)), priority=99)
    assert ("mlp_block" in served()) != fused
    with kc.use(profile=path, strict=strict):
        assert served() == before[0]
        assert (served(20) == before[1]) == strict


def test_a_pinned_block_that_is_gone_raises_or_warns(served, add_backend, pin, path):
    plugin = add_backend("acme", *kernels("rms_norm", *BLOCKS))
    pin(served)
    kc.unregister(plugin)
    add_backend("acme", *kernels("rms_norm"))
    with kc.use(profile=path, strict=True), pytest.raises(kc.NoKernelError, match="which its backend lacks"):
        served()
    with kc.use(profile=path), pytest.warns(kc.ProfileWarning, match="which its backend lacks"):
        served()


def test_a_slow_fused_block_gives_way(served, add_backend, costing, path):
    add_backend("acme", *kernels(*BLOCKS, wrap=lambda fn: costing(0.1, fn)))
    kc.tune(served, path, progress=False)
    with kc.use(profile=path, strict=True):
        assert {served()[block] for block in BLOCKS} <= {"cpu_ref", "parts"}


def test_a_scoped_kernel_still_opens_a_pinned_block(served, add_backend, pin, path):
    add_backend("acme", *kernels(*BLOCKS))
    pin(served)
    with kc.use(profile=path, kernels=kernels("gated_activation")):
        assert served()["gated_activation"] == "scope"
