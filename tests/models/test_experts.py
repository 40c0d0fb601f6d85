"""Mixtures of experts: they run through the op, quantize, save and load, and their own code decides the result."""

import copy
import io
import pickle

import pytest
import torch
from safetensors.torch import load_file, save_file
from torch.testing import assert_close
from torch.utils.flop_counter import FlopCounterMode

import kernel_core as kc

transformers = pytest.importorskip("transformers")
Config = pytest.importorskip("kernel_core.hf_quantizer").Config
moe = pytest.importorskip("transformers.integrations.moe")
load = transformers.AutoModelForCausalLM.from_pretrained

_FOUR = dict(num_experts=4, num_experts_per_tok=2, moe_intermediate_size=24)
MIXTURES = {
    "mixtral": ("MixtralForCausalLM", dict(num_local_experts=4)),
    "qwen2_moe": ("Qwen2MoeForCausalLM", dict(_FOUR, shared_expert_intermediate_size=32)),
    "qwen3_moe": ("Qwen3MoeForCausalLM", dict(_FOUR, norm_topk_prob=True, hidden_act="gelu_pytorch_tanh")),
    "olmoe": ("OlmoeForCausalLM", _FOUR),
    "granitemoe": ("GraniteMoeForCausalLM", dict(num_local_experts=4)),
    "deepseek_v3": (
        "DeepseekV3ForCausalLM",
        dict(n_routed_experts=4, num_experts_per_tok=2, moe_intermediate_size=24, n_group=2, topk_group=1)
        | dict(first_k_dense_replace=0, num_key_value_heads=4, q_lora_rank=16, kv_lora_rank=16)
        | dict(qk_rope_head_dim=8, qk_nope_head_dim=8, v_head_dim=8),
    ),
}
SOME_QUICKLY = [pytest.param(each, marks=[pytest.mark.slow] * (each != "qwen2_moe")) for each in MIXTURES]
KEY = "model.layers.0.mlp.experts.gate_up_proj"


@pytest.fixture
def mixture(build):
    def make(family="mixtral", **changes):
        name, settings = MIXTURES[family]
        return build(name, **settings | changes)

    return make


@pytest.fixture
def pair(mixture):
    """Gives a kernelized model, and a stock one with the values that its weights stand for."""

    def make(quantize, family="mixtral", **changes):
        model, twin = kc.kernelize(mixture(family, **changes), quantize=quantize), mixture(family, **changes)
        for key, parameter in model.named_parameters():
            twin.get_parameter(key).copy_(parameter)
        return model, twin

    return make


def experts_of(model):
    return model.model.layers[0].mlp.experts


def details(entries, ending):
    return [each.detail for each in entries if each.name.endswith(ending)]


def assert_same_logits(model, twin, ids):
    with kc.use(only="cpu_ref"):  # which rounds no input
        assert_close(model(ids).logits, twin(ids).logits, rtol=1e-4, atol=1e-4)


@pytest.mark.parametrize("family", SOME_QUICKLY)
def test_a_float_mixture_replays_whole_layers_to_the_stock_result(pair, batch, traced, family):
    model, stock = pair(None, family)
    options = dict(max_new_tokens=3, min_new_tokens=3, return_dict_in_generate=True, output_logits=True, **batch)
    generated, calls = traced(model.generate, **options)
    assert_close(generated.logits, stock.generate(**options).logits, rtol=1e-4, atol=1e-4)
    assert calls["experts"] == 2 * 3
    (layer,) = details(kc.report(model).replaced, "layers.1")
    assert layer.startswith("replayed as")
    assert "experts" in layer
    assert "as written" not in layer


@pytest.mark.parametrize("implementation", ["eager", "batched_mm", "grouped_mm"])
@pytest.mark.parametrize("quantize", ["int8", "int4"])
def test_experts_are_quantized_whichever_way_transformers_runs_them(pair, ids, traced, implementation, quantize):
    model, twin = pair(quantize, experts_implementation=implementation)
    assert details(kc.report(model).replaced, "experts") == [f"experts, silu, {quantize}"] * 2
    assert experts_of(model).gate_up_proj.shape == experts_of(twin).gate_up_proj.shape
    assert traced(model, ids)[1]["experts"] == 2
    assert_same_logits(model, twin, ids)


def test_an_int8_mixture_is_under_three_tenths_of_its_size(mixture):
    model = mixture()
    before, count = model.get_memory_footprint(), model.num_parameters()
    kc.kernelize(model, quantize="int8")
    assert model.get_memory_footprint() < 0.3 * before
    assert sum(each.nbytes for each in model.state_dict().values()) < 0.3 * before
    assert model.num_parameters() == count
    assert kc.report(model).quantized_share > 0.98


@pytest.mark.parametrize("family", SOME_QUICKLY)
def test_a_quantized_mixture_saves_and_loads_and_loads_quantized(mixture, ids, family, tmp_path):
    model = mixture(family)
    model.save_pretrained(tmp_path / "float")
    expected = kc.kernelize(model, quantize="int4")(ids).logits
    model.save_pretrained(tmp_path / "int4", max_shard_size="10KB")
    for loaded in (load(tmp_path / "int4"), load(tmp_path / "float", quantization_config=Config(bits=4))):
        assert details(kc.report(loaded).replaced, "layers.1.mlp.experts") == details(
            kc.report(model).replaced, "layers.1.mlp.experts"
        )
        assert loaded.state_dict().keys() == model.state_dict().keys()
        assert torch.equal(loaded(ids).logits, expected)


def test_skipped_experts_stay_float_through_a_checkpoint(mixture, ids, traced, tmp_path):
    model = kc.kernelize(mixture(), quantize="int8", skip="layers.0.mlp.experts")
    model.save_pretrained(tmp_path)
    for each in (model, load(tmp_path)):
        assert type(experts_of(each).down_proj) is torch.nn.Parameter
        output, calls = traced(each, ids)
        assert calls["experts"] == 1
        assert torch.equal(output.logits, model(ids).logits)


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (lambda state: state.pop(f"{KEY}_scales"), f"has no {KEY}_scales"),
        (lambda state: [state.pop(KEY + each) for each in ("", "_codes", "_scales")], f"has no {KEY}"),
        (lambda state: state.update({KEY: state[KEY] - torch.tensor([0, 0, 0, 1, 0])}), f"size mismatch for {KEY}"),
    ],
)
def test_a_damaged_checkpoint_is_refused(mixture, tmp_path, damage, message):
    kc.kernelize(mixture(), quantize="int8").save_pretrained(tmp_path)
    state = {key: each.clone() for key, each in load_file(tmp_path / "model.safetensors").items()}
    damage(state)
    save_file(state, tmp_path / "model.safetensors", {"format": "pt"})
    with pytest.raises(kc.ArgumentError, match=message):
        load(tmp_path)


def reloaded(model):
    torch.save(model, file := io.BytesIO())
    return torch.load(io.BytesIO(file.getvalue()), weights_only=False)


@pytest.mark.parametrize(
    "change",
    [
        copy.deepcopy,
        reloaded,
        lambda model: pickle.loads(pickle.dumps(model)),
        lambda model: model.to("cpu").share_memory(),
        lambda model: kc.kernelize(model, quantize="int8"),
        lambda model: kc.kernelize(model, freeze=True),
        kc.restore,
    ],
)
def test_quantized_experts_stay_so(mixture, ids, traced, change):
    model = kc.kernelize(mixture(), quantize="int8")
    expected = model(ids).logits
    changed = change(model)
    output, calls = traced(changed, ids)
    assert calls["experts"] == 2
    assert details(kc.report(changed).replaced, "experts") == ["experts, silu, int8"] * 2
    assert_close(output.logits, expected, rtol=0, atol=0.1 * (change is kc.restore))  # which unfuses the layers


def test_a_cast_changes_the_activations_and_not_the_codes(mixture, ids, traced):
    model = kc.kernelize(mixture(), quantize="int8")
    codes = model.state_dict()[f"{KEY}_codes"].clone()
    output, calls = traced(model.to(torch.bfloat16), ids)
    assert (output.logits.dtype, calls["experts"]) == (torch.bfloat16, 2)
    assert experts_of(model).gate_up_proj.dtype == torch.bfloat16
    assert torch.equal(model.state_dict()[f"{KEY}_codes"], codes)
    assert experts_of(model.to("meta")).gate_up_proj.shape == (4, 128, 32)


def test_restoring_a_float_mixture_leaves_no_op(mixture, ids, traced):
    assert traced(kc.restore(kc.kernelize(mixture())), ids)[1] == {}


@pytest.mark.parametrize("assign", [False, True])
def test_state_dicts_load_in_every_direction(pair, mixture, ids, assign):
    model, twin = pair("int8")
    expected = model(ids).logits
    for state in (model.state_dict(), mixture().state_dict()):
        other = mixture()
        experts_of(other).down_proj.mul_(2)
        kc.kernelize(other, quantize="int8").load_state_dict(state, assign=assign)
        assert torch.equal(other(ids).logits, expected)
    with pytest.raises(RuntimeError, match=f"size mismatch for {KEY}"):
        twin.load_state_dict(model.state_dict())
    with pytest.raises(RuntimeError, match=r"got int8\[512, 32\], expected int8\[1024, 32\]"):
        experts_of(kc.kernelize(mixture(num_local_experts=8), quantize="int8")).load_state_dict(
            experts_of(model).state_dict()
        )


def test_a_write_to_one_expert_holds_exactly(pair, ids):
    model, twin = pair("int8")
    model(ids)
    with pytest.warns(UserWarning, match="from here on it is float"):
        experts_of(model).down_proj[1] += 0.25
    experts_of(twin).down_proj[1] += 0.25
    assert_same_logits(model, twin, ids)
    assert "partly float" in details(kc.report(model).replaced, "0.mlp.experts")[0]
    assert details(kc.report(kc.kernelize(model, quantize="int8")).replaced, "0.mlp.experts") == ["experts, silu, int8"]


def _clamped(self, both):
    gate, up = both.chunk(2, -1)
    return self.act_fn(gate.clamp(max=0.3)) * up


def _swapped(self, both):
    up, gate = both.chunk(2, -1)
    return self.act_fn(gate) * up


def _by_size(self, both):
    gate, up = both.chunk(2, -1)
    return self.act_fn(gate) * up if len(both) < 10 else gate * up


def _subclass(**methods):
    def change(experts, patch):
        kind = type(experts)
        experts.__class__ = type("Own", (kind,), {name: make(kind) for name, make in methods.items()})

    return change


def _doubled(function):
    return lambda *args, **kwargs: 2 * function(*args, **kwargs)


def _own_implementation(experts, patch):
    patch.setitem(moe.ALL_EXPERTS_FUNCTIONS._global_mapping, "grouped_mm", _doubled(moe.batched_mm_experts_forward))


def _biased(experts, patch):
    experts.has_bias, experts.gate_up_proj_bias, experts.down_proj_bias = True, torch.ones(4, 128), torch.ones(4, 32)


CHANGES = {
    "a clamp": _subclass(_apply_gate=lambda kind: _clamped),
    "halves that are swapped": _subclass(_apply_gate=lambda kind: _swapped),
    "a gate that depends on the batch": _subclass(_apply_gate=lambda kind: _by_size),
    "a scaled result": _subclass(forward=lambda kind: _doubled(kind.forward)),
    "other choices": _subclass(forward=lambda kind: lambda self, x, i, w: kind.forward(self, x, 3 - i, w)),
    "a patched instance": lambda experts, patch: setattr(experts, "forward", _doubled(experts.forward)),
    "a patched class": lambda experts, patch: patch.setattr(type(experts), "_apply_gate", _clamped),
    "a patched helper": lambda experts, patch: patch.setattr(moe, "_grouped_linear", _doubled(moe._grouped_linear)),
    "a patch under a decorator of torch's": lambda experts, patch: patch.setattr(
        moe, "_grouped_linear", torch.no_grad()(_doubled(moe._grouped_linear))
    ),
    "a patch to torch": lambda experts, patch: patch.setattr(
        torch.nn.functional, "grouped_mm", _doubled(torch.nn.functional.grouped_mm)
    ),
    "another implementation": _own_implementation,
    "another activation": lambda experts, patch: setattr(experts, "act_fn", torch.nn.Tanh()),
    "biases": _biased,
}


@pytest.mark.slow
@pytest.mark.parametrize("change", CHANGES)
def test_experts_that_compute_something_else_stay_float(mixture, ids, monkeypatch, change):
    model = mixture(num_hidden_layers=1, experts_implementation="grouped_mm")
    CHANGES[change](experts_of(model), monkeypatch)
    expected = model(ids).logits
    assert_close(kc.kernelize(model)(ids).logits, expected, rtol=1e-4, atol=1e-4)
    kc.kernelize(model, quantize="int8")
    assert type(experts_of(model).down_proj) is torch.nn.Parameter
    assert details(kc.report(model).left, "experts")


@pytest.mark.parametrize("quantize", [pytest.param(None, marks=pytest.mark.slow), "int8"])
@pytest.mark.parametrize("change", [*CHANGES, "a hook"])
def test_a_later_change_takes_effect(pair, ids, monkeypatch, change, quantize):
    model, twin = pair(quantize, num_hidden_layers=1, experts_implementation="grouped_mm")
    assert_same_logits(model, twin, ids)
    before = twin(ids).logits
    for each in (model, twin):
        if change == "a hook":
            experts_of(each).act_fn.register_forward_hook(lambda module, args, out: out + 1)
        else:
            CHANGES[change](experts_of(each), monkeypatch)
    assert not torch.allclose(twin(ids).logits, before, atol=1e-2)
    assert_same_logits(model, twin, ids)


def test_a_loop_that_differs_from_transformers_runs_as_written(mixture, ids, monkeypatch):
    model = mixture(experts_implementation="eager")
    loop = type(experts_of(model)).forward.__wrapped__
    kc.kernelize(model)(ids)
    names = tuple("ones_like" if each == "zeros_like" else each for each in loop.__code__.co_names)
    monkeypatch.setattr(loop, "__code__", loop.__code__.replace(co_names=names))
    assert_close(model(ids).logits, mixture(experts_implementation="eager")(ids).logits, rtol=1e-4, atol=1e-4)
    assert details(kc.report(model).left, "0.mlp.experts") == ["its code has changed since kernelize"]


def test_gpt_oss_keeps_float_experts_and_says_why(build):
    model = kc.kernelize(build("GptOssForCausalLM", num_local_experts=4, sliding_window=4), quantize="int8")
    assert details(kc.report(model).left, "0.mlp.experts") == ["GptOssExperts has biases"]


def test_a_router_that_is_a_linear_layer_stays_float(mixture):
    block = torch.nn.ModuleDict(dict(gate=torch.nn.Linear(32, 4), other=torch.nn.Linear(32, 4)))
    block["experts"] = experts_of(mixture())
    report = kc.report(kc.kernelize(block, quantize="int8"))
    assert "it is a router" in details(report.left, "gate")[0]
    assert [each.detail for each in report.replaced if "int8" in each.detail] == [
        "quantized_linear, int8",
        "experts, silu, int8",
    ]


def test_a_router_that_masks_in_place_leaves_the_cache_to_grow_in_place(build, ids):
    sizes = dict(_FOUR, n_routed_experts=4, n_group=2, topk_group=1, first_k_dense_replace=0)
    model, stock = (build("Glm4MoeForCausalLM", **sizes) for _ in range(2))
    options = dict(max_new_tokens=3, min_new_tokens=3, return_dict_in_generate=True, output_logits=True)
    generated = kc.kernelize(model).generate(ids, **options)
    assert_close(generated.logits, stock.generate(ids, **options).logits, rtol=1e-4, atol=1e-4)
    keys = generated.past_key_values.layers[0].keys
    assert keys.untyped_storage().nbytes() > keys.nbytes


def test_experts_that_are_set_to_learn_stay_float(mixture):
    model = mixture().requires_grad_(False)
    experts_of(model).down_proj.requires_grad_()
    kc.kernelize(model, quantize="int8")
    assert "set to learn" in details(kc.report(model).left, "0.mlp.experts")[0]
    assert experts_of(model).down_proj.requires_grad


@pytest.mark.parametrize("quantize", [None, "int8"])
def test_gradients_are_the_stock_ones(pair, ids, quantize):
    model, twin = pair(quantize)
    with torch.enable_grad(), kc.use(only="cpu_ref"):
        for each in (model, twin):
            each.train()(ids, labels=ids, output_router_logits=True).loss.backward()
    learning = {key: each.grad for key, each in model.named_parameters() if each.requires_grad}
    assert (KEY in learning, "model.layers.0.mlp.gate.weight" in learning) == (not quantize, True)
    assert_close(learning, {key: twin.get_parameter(key).grad for key in learning}, rtol=1e-3, atol=1e-4)


def test_a_dispatch_mode_and_autocast_get_the_values_of_the_codes(pair):
    model, twin = pair("int8")
    given = torch.randn(3, 32), torch.tensor([[0, 1], [3, 1], [2, 0]]), torch.rand(3, 2)
    expected = experts_of(twin)(*given)
    with FlopCounterMode(display=False):
        assert_close(experts_of(model)(*given), expected)
    with torch.autocast("cpu"):
        assert_close(experts_of(model)(*given), expected, rtol=0, atol=0.03 * float(expected.abs().max()))


@pytest.mark.slow
@pytest.mark.parametrize("quantize", [None, "int8"])
def test_compiled_experts_run_the_op_and_notice_a_change(pair, traced, quantize):
    experts, twin = map(experts_of, pair(quantize))
    given = torch.randn(3, 32), torch.tensor([[0, 1], [3, 1], [2, 0]]), torch.rand(3, 2)
    compiled = torch.compile(experts, backend="aot_eager", fullgraph=True)
    result, calls = traced(compiled, *given)
    assert calls == {"experts": 1}
    assert torch.equal(result, experts(*given))
    experts.act_fn = twin.act_fn = torch.nn.GELU()
    with kc.use(only="cpu_ref"):
        assert_close(compiled(*given), twin(*given), rtol=1e-4, atol=1e-4)


@pytest.mark.slow
def test_a_quantized_mixture_compiles_and_exports(pair, ids):
    model, twin = pair("int8", num_hidden_layers=1, use_cache=False)
    assert_same_logits(torch.compile(model, backend="aot_eager", fullgraph=True), twin, ids)
    assert_same_logits(torch.export.export(model, (ids,)).module(), twin, ids)


def test_a_router_stays_float_beside_experts_of_any_kind():
    layer = torch.nn.ModuleDict(dict(router=torch.nn.Linear(32, 4), expert=torch.nn.Linear(32, 64)))
    kc.kernelize(layer, quantize="int4")
    assert [type(each.weight) is torch.nn.Parameter for each in layer.values()] == [True, False]


def test_small_experts_are_quantized_after_the_rest_was_frozen(mixture):
    model = kc.kernelize(kc.kernelize(mixture(intermediate_size=8), freeze=True), quantize="int8")
    assert type(experts_of(model).down_proj) is not torch.nn.Parameter


def test_quantized_experts_that_no_longer_are_the_op_stay_in_the_report(mixture):
    model = kc.kernelize(mixture(), quantize="int8")
    experts_of(model).act_fn = torch.nn.Tanh()
    assert details(kc.report(kc.kernelize(model)).left, "experts")
