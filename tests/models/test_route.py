import copy
import functools
import pickle
import sys

import pytest
import torch
from torch import nn
from torch.nn.utils import parametrize, prune
from torch.testing import assert_close

import kernel_core as kc

transformers = pytest.importorskip("transformers")
CLOSE = dict(rtol=1e-4, atol=1e-4)


class Doubled(nn.Module):
    def forward(self, x):
        return 2 * x


def layer(model):
    return model.model.layers[1]


def patch_forward(model):
    mlp = layer(model).mlp
    inner = mlp.forward
    mlp.forward = lambda x: -inner(x)


CHANGES = {
    "a hook": lambda m: layer(m).self_attn.q_proj.register_forward_hook(lambda module, args, out: out * 2),
    "a pre-hook": lambda m: layer(m).register_forward_pre_hook(lambda module, args: (args[0] * 2,)),
    "a hook on the activation": lambda m: layer(m).mlp.act_fn.register_forward_hook(lambda module, args, out: -out),
    "another activation": lambda m: setattr(layer(m).mlp, "act_fn", nn.Tanh()),
    "an adapter": lambda m: setattr(layer(m).mlp, "up_proj", nn.Sequential(layer(m).mlp.up_proj, Doubled())),
    "a patched forward": patch_forward,
    "a new weight": lambda m: setattr(layer(m).mlp.up_proj, "weight", nn.Parameter(layer(m).mlp.up_proj.weight * 2)),
    "a new bias": lambda m: setattr(layer(m).self_attn.v_proj, "bias", nn.Parameter(torch.ones(16))),
    "a new epsilon": lambda m: setattr(layer(m).input_layernorm, "variance_epsilon", 0.5),
    "a new scale": lambda m: setattr(layer(m).self_attn, "scaling", 2.0),
    "pruning": lambda m: prune.l1_unstructured(layer(m).mlp.up_proj, "weight", 0.5),
    "a parametrization": lambda m: parametrize.register_parametrization(layer(m).mlp.up_proj, "weight", Doubled()),
    "a layer removed": lambda m: m.model.layers.pop(1),
    "fewer layers in the config": lambda m: setattr(m.config, "num_hidden_layers", 1),
    "a bidirectional config": lambda m: setattr(m.config, "is_causal", False),
    "float64": lambda m: m.double(),
}


@pytest.mark.parametrize("change", CHANGES)
def test_a_change_after_the_first_call_is_obeyed(change, build, ids, blocks):
    stock, model = build(), kc.kernelize(build())
    before = model(ids).logits
    for each in (stock, model):
        CHANGES[change](each)
    expected = stock(ids).logits
    assert change == "float64" or not torch.allclose(expected, before, **CLOSE)
    assert_close(model(ids).logits, expected, **CLOSE)


def test_the_route_comes_back_when_the_hook_goes_and_the_report_says_why_it_left(build, ids, blocks):
    model = kc.kernelize(build())
    model(ids, output_hidden_states=True)  # leaves Transformers' own hooks behind
    with layer(model).register_forward_hook(lambda *args: None):
        model(ids)
        assert "steps aside while a layer has hooks" in str(kc.report(model))
    assert not blocks.calls
    model(ids)
    assert len(blocks.calls) == 4


def test_a_hook_for_every_module_sees_every_module(build, ids):
    def count(model):
        seen = []
        with nn.modules.module.register_module_forward_hook(lambda module, *rest: seen.append(module)):
            model(ids)
        return [name for module in seen for name, each in model.named_modules() if each is module]

    assert count(kc.kernelize(build())) == count(build())


CALLS = {
    "positions by row": dict(position_ids=torch.arange(8) + torch.tensor([[0], [5], [90]])),
    "packed sequences": dict(position_ids=torch.tensor([[0, 1, 2, 0, 1, 2, 3, 4]]), use_cache=False),
    "a mask in four dimensions": dict(attention_mask=torch.ones(3, 1, 8, 8, dtype=torch.bool)),
    "padding on the right": dict(attention_mask=torch.tensor([[1] * 8, [1] * 5 + [0] * 3, [1] + [0] * 7])),
    "not causal": dict(is_causal=False),
    "no cache": dict(use_cache=False),
    "a tuple": dict(return_dict=False),
    "hidden states": dict(output_hidden_states=True),
    "the first hidden state": dict(output_hidden_states=0),
}


@pytest.mark.parametrize("call", CALLS)
def test_the_decoder_answers_each_kind_of_call_as_before(call, build, batch):
    decoder = build().model
    expected = decoder(batch["input_ids"], **CALLS[call])
    out = kc.kernelize(decoder)(batch["input_ids"], **CALLS[call])
    assert (type(out), len(out)) == (type(expected), len(expected))
    assert_close(out[0], expected[0], **CLOSE)


def test_bad_inputs_get_the_errors_that_they_got_before(build, ids):
    model = kc.kernelize(build())
    with pytest.raises(ValueError, match="exactly one of input_ids or inputs_embeds"):
        model()
    with pytest.raises(IndexError):
        model(ids + 100)
    cache = model(ids).cache
    with pytest.raises(RuntimeError, match="Sizes of tensors must match"):
        model(ids.repeat(2, 1), cache=cache)
    assert cache.get_seq_length() == 8


def test_autocast_gives_the_dtype_that_it_gave_before(build, ids):
    model = build()
    with torch.autocast("cpu", torch.bfloat16):
        expected = model(ids).logits
        assert_close(kc.kernelize(model)(ids).logits, expected, rtol=0.1, atol=0.2)


def test_the_cache_grows_in_place(build, ids):
    model = kc.kernelize(build())
    cache = model(ids).cache
    earlier = cache.layers[0].keys
    model(ids[:, :1], cache=cache)
    assert type(cache) is transformers.DynamicCache
    assert cache.layers[0].keys.shape[2] == 9
    assert cache.layers[0].keys.data_ptr() == earlier.data_ptr()


def fork(cache):
    other = copy.copy(cache)
    other.layers = [copy.copy(each) for each in cache.layers]
    return other


def cropped(cache):
    cache.crop(-3)
    return cache


def reordered(cache):
    cache.reorder_cache(torch.tensor([2, 0, 0]))
    return cache


def emptied(cache):
    cache.reset()
    return cache


@pytest.mark.parametrize(
    "edit", [cropped, reordered, emptied, fork, copy.deepcopy, lambda cache: pickle.loads(pickle.dumps(cache))]
)
def test_a_cache_that_is_edited_or_copied_continues_right_and_spoils_no_tensor_handed_out(edit, build, batch):
    def run(model):
        ids = batch["input_ids"]
        cache = model(ids, cache=transformers.DynamicCache()).cache
        held = cache.layers[1].values
        edited = edit(cache)
        first = model(ids[:, 2:4], cache=edited).logits
        second = model(ids[:, 5:], cache=cache).logits
        return first, second, model(ids[:, :1], cache=edited).logits, held

    assert_close(run(kc.kernelize(build())), run(build()), **CLOSE)


def test_one_cache_passes_between_the_route_the_modules_and_inference_mode(build, ids):
    def run(model):
        with torch.inference_mode():
            cache = model(ids).cache
        modes = [{}, dict(output_hidden_states=True), {}, {}]
        return [model(ids[:, :2], cache=cache, **mode).logits for mode in modes]

    assert_close(run(kc.kernelize(build("qwen2"))), run(build("qwen2")), **CLOSE)


def test_a_kernel_that_fails_part_way_leaves_the_cache_as_it_was(build, ids):
    def broken(gate, up, activation):
        raise ZeroDivisionError

    model = kc.kernelize(build())
    cache = model(ids).cache
    with kc.use(kernels=kc.Kernel("gated_activation", broken)), pytest.raises(ZeroDivisionError):
        model(ids[:, :1], cache=cache)
    assert_close(model(ids[:, :2], cache=cache).logits, model(torch.cat((ids, ids[:, :2]), 1)).logits[:, 8:], **CLOSE)


def rms_norm(x, weight, eps):
    return nn.functional.rms_norm(x, x.shape[-1:], weight, eps)


@pytest.mark.parametrize(
    "settings",
    [
        dict(kernels=kc.Kernel("rms_norm", rms_norm)),
        dict(prefer={"rms_norm": "cpu_ref"}),
        dict(prefer=["parts", "cpu_ref"]),
        dict(only="cpu_ref", strict=True),
    ],
)
def test_settings_for_the_ops_inside_a_block_are_obeyed(settings, build, ids, blocks):
    model = kc.kernelize(build())
    expected = model(ids).logits
    with kc.use(**settings), kc.trace() as trace:
        assert_close(model(ids).logits, expected, **CLOSE)
    (norms,) = [record for record in trace.records if record.op == "rms_norm"]
    assert (norms.backend, norms.calls) == ("scope" if "kernels" in settings else "cpu_ref", 5)


def test_a_plugin_that_outranks_the_blocks_backend_is_not_bypassed(build, ids, blocks, add_backend, traced):
    model = kc.kernelize(build())
    assert "gated_activation" not in traced(model, ids)[1]
    add_backend("acme", kc.Kernel("gated_activation", lambda gate, up: nn.functional.silu(gate) * up))
    calls = traced(model, ids)[1]
    assert ("attention" in calls, calls["gated_activation"]) == (False, 2)


def test_a_block_that_no_kernel_takes_is_no_fallback(build, ids, add_backend):
    declining = [
        kc.Kernel(op, lambda **arguments: None, accepts=lambda call: "no") for op in ("attention_block", "mlp_block")
    ]
    add_backend("picky", *declining)
    model = kc.kernelize(build())
    with kc.use(only=["picky", "cpu_ref"]), kc.trace() as trace:
        model(ids)
    assert {record.backend for record in trace.records if record.op.endswith("block")} == {"parts"}
    assert not any(record.fallback for record in trace.records)


def test_a_skipped_layer_runs_its_own_code_among_the_blocks(build, batch, blocks):
    options = dict(max_new_tokens=4, return_dict_in_generate=True, output_logits=True)
    expected = build("mistral").generate(**batch, **options).logits
    model = kc.kernelize(build("mistral"), skip="layers.0")
    assert_close(model.generate(**batch, **options).logits, expected, **CLOSE)
    assert blocks.calls.count("mlp_block") == 4


def negated(function):
    return lambda *args, **kwargs: -function(*args, **kwargs)


def patch_class(part):
    return lambda model, patch: patch.setattr(type(part(model)), "forward", negated(type(part(model)).forward))


def assign_class(model, patch):
    kind = type(layer(model).mlp)
    layer(model).mlp.__class__ = type("Negated", (kind,), {"forward": negated(kind.forward)})


def patch_attention_function(model, patch):
    table = transformers.modeling_utils.ALL_ATTENTION_FUNCTIONS
    stock = table["sdpa"]
    patch.setitem(table._global_mapping, "sdpa", lambda *args, **kwargs: (-stock(*args, **kwargs)[0], None))


def patch_head(model, patch):
    stock = type(model).forward

    @functools.wraps(stock)
    def forward(*args, **kwargs):
        out = stock(*args, **kwargs)
        out.logits = -out.logits
        return out

    patch.setattr(type(model), "forward", forward)


PATCHES = {
    "the MLP's class": patch_class(lambda m: layer(m).mlp),
    "the norm's class": patch_class(lambda m: m.model.norm),
    "the layer's class": patch_class(layer),
    "the model's class": patch_head,
    "__class__": assign_class,
    "the rotation": lambda m, patch: patch.setattr(
        sys.modules[type(m).__module__], "apply_rotary_pos_emb", lambda q, k, cos, sin: (q, k)
    ),
    "the attention function": patch_attention_function,
    "is_causal": lambda m, patch: setattr(m.model.layers[0].self_attn, "is_causal", False),
    "an embedding with no weight": lambda m, patch: m.set_input_embeddings(
        nn.Sequential(m.get_input_embeddings(), Doubled())
    ),
}


@pytest.mark.parametrize("name", PATCHES)
def test_code_that_is_patched_after_kernelize_runs_in_the_model_and_in_its_copies(name, build, ids, monkeypatch):
    def logits(model):
        return torch.stack(
            model.generate(ids, max_new_tokens=3, return_dict_in_generate=True, output_logits=True).logits
        )

    model = kc.kernelize(build())
    before = logits(model)
    PATCHES[name](model, monkeypatch)
    ours = logits(model), logits(copy.deepcopy(model))
    expected = logits(kc.restore(model))
    assert not torch.allclose(expected, before, **CLOSE)
    assert_close(ours, (expected, expected), **CLOSE)


def test_the_route_comes_back_when_a_patch_is_undone(build, ids, blocks, monkeypatch):
    model = kc.kernelize(build())
    with monkeypatch.context() as patch:
        PATCHES["the MLP's class"](model, patch)
        model(ids)
        assert {each.kind for each in kc.report(model).left if "changed" in each.detail} == {"gated MLP", "fast route"}
    assert not blocks.calls
    model(ids)
    assert len(blocks.calls) == 4


def test_attention_that_declares_a_cap_on_its_scores_gets_no_route(build):
    model = build()
    layer(model).self_attn.attn_logit_softcapping = 50.0
    assert "fast route: its attention caps its scores" in str(kc.report(kc.kernelize(model)))
