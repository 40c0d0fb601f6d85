import copy
import gc
import json
import pickle
import weakref

import pytest
import torch
from torch import nn
from torch.testing import assert_close

import kernel_core as kc

safetensors = pytest.importorskip("safetensors.torch")


def rounded(model, bits):
    """The float model whose weights are what the quantized one's codes stand for."""
    twin = copy.deepcopy(model)
    vocabulary = (twin.get_input_embeddings(), twin.get_output_embeddings())
    weights = {module.weight: (module, 8) for module in vocabulary}
    for module in twin.modules():
        if type(module).__name__ in ("Linear", "Conv1D"):
            weights.setdefault(module.weight, (module, bits))
    for weight, (module, width) in weights.items():
        matrix = weight.T if type(module).__name__ == "Conv1D" else weight
        matrix.copy_(kc.quantize(matrix, width).dequantize())
    return twin


def small():
    torch.manual_seed(0)
    return nn.Sequential(nn.Linear(40, 50), nn.LayerNorm(50), nn.Linear(50, 7, bias=False))


@pytest.mark.parametrize(
    ("family", "bits"), [("llama", 4), ("qwen2", 8), ("gemma", 4), ("gpt2", 4), ("bert", 8), ("t5", 4)]
)
def test_a_quantized_model_computes_with_the_rounded_weights_and_loads_again(family, bits, build, ids, tmp_path):
    model = build(family, **(dict(tie_word_embeddings=True) if family == "llama" else {}))
    inputs = dict(input_ids=ids) | (dict(decoder_input_ids=ids) if family == "t5" else {})
    expected = rounded(model, bits)(**inputs).logits
    kc.kernelize(model, quantize=f"int{bits}")
    with kc.use(only="cpu_ref"):  # which rounds no input
        assert_close(model(**inputs).logits, expected, rtol=2e-4, atol=2e-4)
    logits = model(**inputs).logits
    assert (logits - expected).norm() < 0.1 * expected.norm()

    model.tie_weights()
    model.save_pretrained(tmp_path)
    again = type(model).from_pretrained(tmp_path)
    assert torch.equal(again(**inputs).logits, logits)
    assert kc.report(again) == kc.report(model)
    assert_close(again.state_dict(), model.state_dict(), rtol=0, atol=0)


def test_generation_looks_tokens_up_in_the_heads_weight(build, ids):
    model = build(tie_word_embeddings=True)
    options = dict(max_new_tokens=5, return_dict_in_generate=True, output_logits=True)
    expected = rounded(model, 4).generate(ids, **options).logits
    kc.kernelize(model, quantize="int4")
    assert model.lm_head.weight is model.model.embed_tokens.weight
    assert (model.lm_head.weight.bits, model.model.layers[0].mlp.up_proj.weight.bits) == (8, 4)
    with kc.use(only="cpu_ref"):
        assert_close(model.generate(ids, **options).logits, expected, rtol=2e-4, atol=2e-4)
    for bad in (-1, 100):  # 100 lies in the padding of the last tile
        with pytest.raises(IndexError):
            model(torch.tensor([[bad]]))


def test_the_float_weights_are_freed_at_once_and_progress_is_shown(build, ids, capsys):
    model = kc.kernelize(build(), kernel_registry=kc.Kernel("softmax", lambda x: x))
    model(ids)
    weights = [weakref.ref(parameter) for parameter in model.parameters() if parameter.ndim == 2]
    gc.disable()
    try:
        kc.kernelize(model, quantize="int8")
        assert not any(weight() is not None for weight in weights)
    finally:
        gc.enable()
    assert "Quantizing to int8" in capsys.readouterr().err


def test_skip_spares_layers_and_whatever_is_tied_to_them(build, ids, blocks, tmp_path):
    model = kc.kernelize(build(tie_word_embeddings=True), quantize="int4", skip=["lm_head", "*.down_proj"])
    floats = [name for name, each in model.named_parameters() if each.ndim == 2 and type(each) is nn.Parameter]
    assert floats == ["model.embed_tokens.weight", *(f"model.layers.{i}.mlp.down_proj.weight" for i in range(2))]
    assert "model.embed_tokens.weight and lm_head.weight are tied" in str(kc.report(model))
    logits = model(ids).logits
    assert len(blocks.calls) == 4
    model.save_pretrained(tmp_path)
    assert torch.equal(type(model).from_pretrained(tmp_path)(ids).logits, logits)


@pytest.mark.parametrize("cast", [lambda m: m.half(), lambda m: m.to(torch.float64), lambda m: m.type(torch.float16)])
def test_casts_change_the_activations_and_no_scale(cast):
    model = small()
    model[0].weight.mul_(1e-7)  # scales that float16 would flush to zero
    kc.kernelize(model, quantize="int8")
    before = model[0].weight.dequantize()
    dtype = cast(model)[1].weight.dtype
    assert model[0].weight.dtype == model(torch.ones(40, dtype=dtype)).dtype == dtype
    assert torch.equal(model.float()[0].weight.dequantize(), before)
    assert model.to("meta")[0].weight.device.type == "meta"


def test_a_failure_part_way_leaves_the_model_as_it_was(build):
    model = build()
    model.model.layers[1].mlp.up_proj.weight[3, 3] = torch.nan
    before = model.state_dict(keep_vars=True), [set(vars(module)) for module in model.modules()]
    with pytest.raises(kc.ArgumentError, match=r"cannot quantize model.layers.1.mlp.up_proj: .*NaN"):
        kc.kernelize(model, quantize="int8")
    assert model.state_dict().keys() == before[0].keys()
    assert all(tensor is before[0][key] for key, tensor in model.state_dict(keep_vars=True).items())
    assert [set(vars(module)) for module in model.modules()] == before[1]
    assert not hasattr(model.config, "quantization_config")


def test_quantization_is_one_way(build, ids, traced):
    model = kc.kernelize(build("gpt2"), quantize="int8")
    logits = model(ids).logits
    assert torch.equal(kc.kernelize(model, quantize="int8")(ids).logits, logits)
    out, calls = traced(kc.restore(model), ids)
    assert set(calls) == {"quantized_linear"}
    assert (out.logits - logits).norm() < 0.03 * logits.norm()
    with pytest.raises(kc.ArgumentError, match="already quantized to int8"):
        kc.kernelize(model, quantize="int4")


@pytest.mark.parametrize("duplicate", [copy.deepcopy, lambda model: pickle.loads(pickle.dumps(model))])
def test_a_copy_has_its_own_codes(duplicate, build, ids):
    model = kc.kernelize(build(tie_word_embeddings=True), quantize="int4")
    logits, twin = model(ids).logits, duplicate(model)
    assert torch.equal(twin(ids).logits, logits)
    assert twin.state_dict().keys() == model.state_dict().keys()
    twin.load_state_dict({key: value / 2 for key, value in build(tie_word_embeddings=True).state_dict().items()})
    assert not torch.equal(twin(ids).logits, logits)
    assert torch.equal(model(ids).logits, logits)


def test_a_plain_module_saves_to_safetensors_and_loads_again(tmp_path):
    model, x = kc.kernelize(small(), quantize="int4"), torch.randn(3, 40)
    safetensors.save_file(model.state_dict(), tmp_path / "model.safetensors")
    other = small()
    other[0].weight.zero_()
    kc.kernelize(other, quantize="int4")
    other.load_state_dict(safetensors.load_file(tmp_path / "model.safetensors"))
    assert torch.equal(other(x), model(x))


def test_a_state_dict_that_does_not_fit_is_refused():
    state = kc.kernelize(small(), quantize="int4").state_dict()
    with pytest.raises(RuntimeError, match=r"size mismatch for 0.weight"):
        small().load_state_dict(state, strict=False)
    with pytest.raises(RuntimeError, match=r"0.weight: got int4\[50, 40\], expected int8\[50, 40\]"):
        kc.kernelize(small(), quantize="int8").load_state_dict(state)
    model = kc.kernelize(small(), quantize="int4")
    with pytest.raises(RuntimeError, match=r'Missing key.*"0.weight_scales"'):
        model.load_state_dict({key: value for key, value in state.items() if key != "0.weight_scales"})
    state["2.weight"][0] = 2
    with pytest.raises(RuntimeError, match=r"2.weight: .*layout is version 2"):
        model.load_state_dict(state)


def test_from_pretrained_checks_the_version_and_that_nothing_is_missing(build, tmp_path):
    model = kc.kernelize(build(), quantize="int8")
    model.save_pretrained(tmp_path)
    file, key = tmp_path / "model.safetensors", "model.layers.1.mlp.up_proj.weight"
    state = model.state_dict()
    for changed, message in (
        ({name: value for name, value in state.items() if name != f"{key}_codes"}, f"has no {key}_codes"),
        (state | {key: torch.tensor([7, 8, 32, 64, 32])}, "layout is version 7"),
    ):
        safetensors.save_file(changed, file, metadata={"format": "pt"})
        with pytest.raises(kc.ArgumentError, match=message):
            type(model).from_pretrained(tmp_path)
    config = json.loads((tmp_path / "config.json").read_text())
    config["quantization_config"]["layout"] = 2
    (tmp_path / "config.json").write_text(json.dumps(config))
    with pytest.raises(kc.ArgumentError, match="layout version 2"):
        type(model).from_pretrained(tmp_path)


@pytest.mark.slow
def test_a_new_process_loads_a_saved_model_after_one_import_and_fails_without_it(build, ids, tmp_path, run_python):
    model = kc.kernelize(build(tie_word_embeddings=True), quantize="int4")
    model.save_pretrained(tmp_path / "saved")
    output = run_python(f"""
        import pytest, torch
        from transformers import AutoModelForCausalLM
        with pytest.raises(RuntimeError, match="mismatch"):
            AutoModelForCausalLM.from_pretrained("saved")
        import kernel_core.hf_quantizer
        model = AutoModelForCausalLM.from_pretrained("saved")
        print(model.generate(torch.tensor({ids.tolist()}), max_new_tokens=4).tolist())
        half = AutoModelForCausalLM.from_pretrained("saved", dtype=torch.float16)
        assert half(torch.tensor([[5]])).logits.dtype == torch.float16
        assert torch.equal(half.lm_head.weight.scales, model.lm_head.weight.scales)
    """)
    assert json.loads(output.splitlines()[-1]) == model.generate(ids, max_new_tokens=4).tolist()


def test_code_that_reads_a_quantized_weight_itself_gets_its_values():
    torch.manual_seed(0)
    model, x = nn.TransformerEncoderLayer(32, 4, 64, batch_first=True).eval(), torch.randn(2, 5, 32)
    expected = model(x)
    kc.kernelize(model, quantize="int8")
    assert_close(model(x), expected, rtol=0, atol=0.05)
    weight = model.linear1.weight
    assert torch.equal(x @ weight.T, x @ weight.dequantize().T)
    assert torch.equal(2 * weight, weight.dequantize() * 2)


def test_gradients_pass_through_quantized_layers():
    model, x = kc.kernelize(small(), quantize="int8"), torch.randn(3, 40, requires_grad=True)
    with torch.enable_grad():
        ours, theirs = (torch.autograd.grad(each(x).sum(), x) for each in (model, small()))
    assert_close(ours, theirs, rtol=0, atol=0.02)


def test_weights_that_the_config_ties_but_that_differ_stay_apart_when_loaded(build, ids, tmp_path):
    model = build(tie_word_embeddings=True)
    model.lm_head.weight = nn.Parameter(model.lm_head.weight.flip(0))
    kc.kernelize(model, quantize="int8").save_pretrained(tmp_path)
    assert torch.equal(type(model).from_pretrained(tmp_path)(ids).logits, model(ids).logits)


def in_two_steps(model):
    kc.kernelize(model, quantize="int8", skip="lm_head")
    kc.kernelize(model, quantize="int8", skip="layers.0")


def with_a_patched_layer(model):
    layer = model.model.layers[0].mlp.up_proj
    layer.forward = layer.forward
    kc.kernelize(model, quantize="int8")


@pytest.mark.parametrize("quantize", [in_two_steps, with_a_patched_layer])
def test_a_checkpoint_says_which_layers_are_float_whatever_the_cause(quantize, build, tmp_path):
    model = build()
    quantize(model)
    model.save_pretrained(tmp_path)
    assert_close(type(model).from_pretrained(tmp_path).state_dict(), model.state_dict(), rtol=0, atol=0)


def test_a_damaged_checkpoint_is_refused_with_the_cause(build, tmp_path):
    model = kc.kernelize(build(), quantize="int8")
    model.save_pretrained(tmp_path)
    state = model.state_dict() | {"model.norm.weight": torch.ones(1)}  # which would broadcast
    safetensors.save_file(state, tmp_path / "model.safetensors", metadata={"format": "pt"})
    with pytest.raises((RuntimeError, kc.ArgumentError), match="mismatch"):  # ours where Transformers does not compare
        type(model).from_pretrained(tmp_path)
    config = json.loads((tmp_path / "config.json").read_text())
    settings = config["quantization_config"]
    for changed, message in (
        ({"quant_method": "kernel_core", "layout": 2}, "layout version 2"),
        (settings | {"floats": "lm_head"}, "'lm_head' for 'floats', expected a list"),
    ):
        (tmp_path / "config.json").write_text(json.dumps(config | {"quantization_config": changed}))
        with pytest.raises(kc.ArgumentError, match=message):
            type(model).from_pretrained(tmp_path)
