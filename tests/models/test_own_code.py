"""Whatever a user changes, and whenever, a kernelized model does what the stock one does."""

import copy
import functools
import inspect
import sys

import pytest
import torch
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st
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


def generated_logits(model, ids, **options):
    options |= dict(max_new_tokens=4, eos_token_id=None, return_dict_in_generate=True, output_logits=True)
    return torch.stack(model.generate(ids, **options).logits)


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
    "a new bias": lambda m: setattr(layer(m).self_attn.v_proj, "bias", nn.Parameter(torch.ones(2 * m.config.head_dim))),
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


def test_the_report_says_how_each_layer_last_ran_and_why(build, ids, blocks):
    def layers(entries):
        return {each.name: each.detail for each in entries if each.kind == "layer"}

    model, seen = kc.kernelize(build(), quantize="int8"), []
    assert set(layers(kc.report(model).replaced).values()) == {"replayed, when it is called"}
    model(ids, output_hidden_states=True, output_attentions=True)  # leaves Transformers' own hooks behind
    with layer(model).mlp.register_forward_hook(lambda *args: seen.append(args)):
        model(ids)
    report = kc.report(model)
    assert layers(report.replaced)["model.layers.0"].startswith("replayed as attention_block, mlp_block")
    (reason,) = layers(report.left).values()
    assert reason.startswith("it ran as written, since test_the_report_says")
    assert reason.endswith("<lambda> changes a list")
    assert 0.99 < report.quantized_share < 1
    model(ids)
    assert not layers(kc.report(model).left)
    assert "of 3 calls ran as written" in layers(kc.report(model).replaced)["model.layers.1"]
    assert len(seen) == 1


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
    cache = model(ids).past_key_values
    with pytest.raises(RuntimeError, match="Sizes of tensors must match"):
        model(ids.repeat(2, 1), past_key_values=cache)
    assert cache.get_seq_length() == 8


def test_autocast_gives_the_dtype_that_it_gave_before(build, ids):
    model = build()
    with torch.autocast("cpu", torch.bfloat16):
        expected = model(ids).logits
        assert_close(kc.kernelize(model)(ids).logits, expected, rtol=0.1, atol=0.2)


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


def patch_function(owner, name):
    return lambda model, patch: patch.setattr(owner(model), name, negated(getattr(owner(model), name)))


def patch_update(model, patch):
    stock = transformers.DynamicCache.update

    def update(self, keys, values, *args, **kwargs):
        return stock(self, keys, -values, *args, **kwargs)

    patch.setattr(transformers.DynamicCache, "update", update)


PATCHES = {
    "the activation's class": patch_class(lambda m: layer(m).mlp.act_fn),
    "rotate_half": patch_function(lambda m: sys.modules[type(m).__module__], "rotate_half"),
    "the cache's update": patch_update,
    "functional.silu": lambda m, patch: patch.setattr(nn.functional, "silu", nn.functional.relu),
    "torch.rsqrt": lambda m, patch: patch.setattr(torch, "rsqrt", torch.sqrt),
    "functional.linear": patch_function(lambda m: nn.functional, "linear"),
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
    logits = functools.partial(generated_logits, ids=ids)
    model = kc.kernelize(build())
    before = logits(model)
    PATCHES[name](model, monkeypatch)
    ours = logits(model), logits(copy.deepcopy(model))
    expected = logits(kc.restore(model))
    assert not torch.allclose(expected, before, **CLOSE)
    assert_close(ours, (expected, expected), **CLOSE)


def test_a_layer_is_fused_again_when_a_patch_is_undone(build, ids, blocks, monkeypatch):
    model = kc.kernelize(build())
    with monkeypatch.context() as patch:
        PATCHES["the MLP's class"](model, patch)
        model(ids)
    assert "mlp_block" not in blocks.calls
    model(ids)
    assert blocks.calls.count("mlp_block") == 2


def test_a_subclass_has_its_say_on_every_token(build, ids):
    class Censored(transformers.LlamaForCausalLM):
        def forward(self, *args, **kwargs):
            out = super().forward(*args, **kwargs)
            out.logits[..., 50:] = -torch.inf
            return out

    model = build()
    assert model.generate(ids, max_new_tokens=8)[0, 8:].max() >= 50
    model.__class__ = Censored
    assert kc.kernelize(model).generate(ids, max_new_tokens=8)[0, 8:].max() < 50


def test_a_scale_that_changes_after_kernelize_is_obeyed(build, ids):
    stock, model = build("GraniteForCausalLM"), kc.kernelize(build("GraniteForCausalLM"))
    generated_logits(model, ids)
    for each in (stock, model):
        each.config.logits_scaling, layer(each).residual_multiplier = 4.0, 0.5
    assert_close(generated_logits(model, ids), generated_logits(stock, ids), **CLOSE)


def test_a_window_holds_whatever_the_layers_are_typed(build):
    options = dict(sliding_window=12, layer_types=["full_attention"] * 2)
    ids = torch.randint(3, 100, (1, 40))
    expected = generated_logits(build("mistral", **options), ids)
    assert_close(generated_logits(kc.kernelize(build("mistral", **options)), ids), expected, **CLOSE)


def test_a_processor_and_a_criterion_may_change_the_model_and_the_tokens(build, ids):
    def run(model):
        def retune(ids, scores):
            model.model.rotary_emb.inv_freq.mul_(1.5)
            return scores

        def rewrite(ids, scores):
            ids[:, -1] = ids[:, -1] % 40 + 3
            return torch.zeros(1, dtype=torch.bool)

        return generated_logits(model, ids, logits_processor=[retune], stopping_criteria=[rewrite])

    assert_close(run(kc.kernelize(build())), run(build()), **CLOSE)


@pytest.mark.parametrize("norm", ["model.norm", "model.layers.1.input_layernorm"])
@pytest.mark.parametrize("early", [False, True])
def test_a_norm_may_take_another_branch_for_many_rows(early, norm, build):
    stock, model = build(), build()
    usual = type(model.model.norm)

    class Branching(usual):
        def forward(self, x):
            return super().forward(x) * 2 if x.shape[1] > 700 else super().forward(x)

    if early:
        kc.kernelize(model)
    for each in (stock, model):
        each.get_submodule(norm).__class__ = Branching
    if not early:
        kc.kernelize(model)
    for length in (5, 701, 700, 702):
        ids = torch.randint(3, 100, (1, length))
        assert_close(model(ids).logits, stock(ids).logits, **CLOSE)


def without_heads(model):
    """Its second layer keeps one key head, and the two query heads that go with it."""
    attention = layer(model).self_attn
    for each, rows in ((attention.q_proj, 16), (attention.k_proj, 8), (attention.v_proj, 8)):
        each.weight.data = each.weight.data[:rows].clone()
    attention.o_proj.weight.data = attention.o_proj.weight.data[:, :16].clone()
    return model


def test_heads_may_be_pruned_from_one_layer(build, ids):
    model, expected = kc.kernelize(build()), generated_logits(without_heads(build()), ids)
    generated_logits(model, ids)
    for each in (without_heads(model), kc.kernelize(without_heads(build()))):
        assert_close(generated_logits(each, ids), expected, **CLOSE)
        assert not [entry for entry in kc.report(each).left if entry.kind == "layer"]


def test_a_skipped_layer_gets_the_arguments_that_it_gets_in_the_stock_model(build):
    model, masks = kc.kernelize(build(), skip="layers.0"), []
    model.model.layers[0].register_forward_pre_hook(
        lambda *args: masks.append(args[2]["attention_mask"]), with_kwargs=True
    )
    model(torch.randint(3, 100, (1, 1200)))
    assert masks == [None]


def test_no_op_runs_in_a_skipped_part_of_a_layer(build, ids, traced):
    model = kc.kernelize(build(), skip="layers.0.input_layernorm")
    with kc.use(only="cpu_ref"):
        assert traced(model, ids)[1]["rms_norm"] == 4
    assert "layer: it holds a skipped module" in str(kc.report(model))


def test_a_part_keeps_a_registry_of_its_own(build, ids, ran):
    model = kc.kernelize(build())
    kc.kernelize(layer(model).mlp, kernel_registry=kc.Kernel("gated_activation", lambda gate, up: up, name="mine"))
    assert "scope/mine" in ran(model, ids)


def counting(graphs):
    return lambda graph, inputs: graphs.append(graph) or graph


@pytest.mark.parametrize("registry", [(), [kc.Kernel("softmax", lambda x: x)]])
def test_accelerates_shallow_copies_run_their_compiled_layers_in_their_own_mode(registry, build, batch):
    accelerate = pytest.importorskip("accelerate")
    options, graphs = dict(dropout=0.5, ffn_dim=64, word_embed_proj_dim=32, use_cache=False), []
    model, real = (
        kc.kernelize(build("OPTForCausalLM", **options).train(), kernel_registry=registry),
        batch["attention_mask"].bool(),
    )
    torch.compiler.reset()
    compiled = accelerate.utils.compile_regions(model, backend=counting(graphs)).eval()
    assert_close(compiled(**batch).logits[real], build("OPTForCausalLM", **options)(**batch).logits[real], **CLOSE)
    assert any("scaled_dot_product_attention" in each.code for each in graphs)
    assert inspect.signature(compiled.forward) == inspect.signature(build("OPTForCausalLM", **options).forward)


def test_many_replaced_modules_compile_each_by_itself():
    torch.compiler.reset()
    kinds = (nn.LayerNorm, nn.RMSNorm, lambda width: nn.Linear(width, 4))
    model, graphs = kc.kernelize(nn.ModuleList(kind(width) for kind in kinds for width in range(4, 14))), []
    for module in model:
        x = torch.randn(2, module.weight.shape[-1])
        expected = module(x)
        module.compile(fullgraph=True, backend=counting(graphs))
        assert_close(module(x), expected)
    assert len(graphs) == 30


@pytest.mark.parametrize(
    "name", ["a new epsilon", "another activation", "the activation's class", "functional.silu", "the norm's class"]
)
def test_a_compiled_model_obeys_changes_too(name, build, ids, monkeypatch):
    model = kc.kernelize(build(use_cache=False))
    (CHANGES[name] if name in CHANGES else functools.partial(PATCHES[name], patch=monkeypatch))(model)
    torch.compiler.reset()
    out = torch.compile(model, backend="eager", fullgraph=True)(ids).logits
    assert_close(out, kc.restore(model)(ids).logits, **CLOSE)


def halve_keys(cache):
    cache.layers[0].keys.mul_(0.5)


def replace_values(cache):
    cache.layers[1].values.data = cache.layers[1].values + 1


EDITS = {
    "keys halved": halve_keys,
    "values replaced": replace_values,
    "reordered": lambda cache: cache.reorder_cache(torch.tensor([0])),
}
WEIGHTS = {
    "a write": lambda m: layer(m).mlp.down_proj.weight.mul_(1.1),
    "a write through .data": lambda m: m.model.layers[0].input_layernorm.weight.data.add_(0.1),
    "training": lambda m: m.train(not m.training),
}
# The others change the number of layers or the dtype, which a cache would not survive, or cannot be done twice.
ONCE = {"a layer removed", "fewer layers in the config", "float64", "pruning", "a parametrization", "an adapter"}
STEPS = sorted({*CHANGES, *PATCHES, *EDITS, *WEIGHTS, "undo the patches"} - ONCE - {"an embedding with no weight"})


@settings(max_examples=25, suppress_health_check=[HealthCheck.function_scoped_fixture])
@given(
    st.sampled_from(["llama", "mistral", "qwen3", "gemma"]),
    st.lists(st.tuples(st.sampled_from(STEPS), st.integers(1, 3)), max_size=6),
)
def test_changes_between_calls_and_between_tokens_make_no_difference(build, ids, family, steps):
    def run(model):
        def change(name):
            if name in PATCHES:
                PATCHES[name](model, patch)
            elif name in EDITS:
                EDITS[name](cache)
            else:
                (CHANGES | WEIGHTS).get(name, lambda model: patch.undo())(model)

        def between_tokens(tokens, scores):
            change(pending.pop()) if pending else None
            return scores.fill_(0).index_fill_(1, torch.tensor([7]), 1)  # so that a near tie cannot part the two

        with pytest.MonkeyPatch.context() as patch:
            cache = model(ids).past_key_values
            seen = [model(ids[:, :1], past_key_values=cache).logits]
            for name, count in steps[::2]:
                change(name)
                seen.append(model(ids[:, :count], past_key_values=cache).logits)
            pending, so_far = [name for name, _ in steps[1::2]], torch.full((1, cache.get_seq_length() + 1), 5)
            return *seen, generated_logits(model, so_far, past_key_values=cache, logits_processor=[between_tokens])

    assert_close(run(kc.kernelize(build(family))), run(build(family)), rtol=1e-3, atol=1e-3)
