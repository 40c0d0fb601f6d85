"""Whatever saves loads to the same outputs, or the save is refused."""

import json

import pytest
import torch
from torch import nn
from torch.testing import assert_close

import kernel_core as kc

transformers = pytest.importorskip("transformers")
safetensors = pytest.importorskip("safetensors.torch")
Config = pytest.importorskip("kernel_core.hf_quantizer").Config
EXACT = dict(rtol=0, atol=0)


def again(model, folder, **options):
    model.save_pretrained(folder, **options)
    return type(model).from_pretrained(folder)


def rewrite(folder, change):
    file = folder / "model.safetensors"
    safetensors.save_file(change(safetensors.load_file(file)), file, metadata={"format": "pt"})


def test_a_state_dict_with_another_head_is_refused_by_a_tied_model_and_changes_nothing(build, ids):
    model = kc.kernelize(build(tie_word_embeddings=True), quantize="int8")
    logits, untied = model(ids).logits, build()
    for state in (untied.state_dict(), kc.kernelize(untied, quantize="int8").state_dict()):
        with pytest.raises(RuntimeError, match=r"embed_tokens.weight and lm_head.weight are one tied weight"):
            model.load_state_dict(state)
    assert torch.equal(model(ids).logits, logits)


@pytest.mark.parametrize("key", ["lm_head.weight", "model.embed_tokens.weight"])
def test_either_name_of_a_tied_weight_loads_it(key, build):
    model, new = kc.kernelize(build(tie_word_embeddings=True), quantize="int8"), torch.randn(100, 32)
    model.load_state_dict({key: new}, strict=False)
    assert model.lm_head.weight is model.model.embed_tokens.weight
    assert torch.equal(model.lm_head.weight, kc.quantize(new, 8).dequantize())


def test_a_tied_models_state_dict_loads_its_head_into_an_untied_one_or_says_that_it_is_missing(build):
    state = kc.kernelize(build(tie_word_embeddings=True), quantize="int8").state_dict()
    with pytest.raises(RuntimeError, match=r'Missing key.*"lm_head.weight"'):
        kc.kernelize(build(), quantize="int8").load_state_dict(state)


def a_linear():
    return nn.Linear(32, 100, bias=False)


NEW_HEADS = {
    "module": lambda model: setattr(model, "lm_head", a_linear()),
    "quantized module": lambda model: setattr(model, "lm_head", kc.kernelize(a_linear(), quantize="int8")),
    "parameter": lambda model: setattr(model.lm_head, "weight", a_linear().weight),
    "setter": lambda model: model.set_output_embeddings(a_linear()),
    "embedding": lambda model: model.set_input_embeddings(nn.Embedding(100, 32)),
    "tie": lambda model: setattr(model.lm_head, "weight", model.model.embed_tokens.weight),
    "shared layer": lambda model: model.model.layers.__setitem__(1, model.model.layers[0]),
}


@pytest.mark.parametrize("tied", [False, True])
@pytest.mark.parametrize("change", NEW_HEADS.values(), ids=NEW_HEADS)
def test_a_new_head_or_tie_is_used_and_saved(change, tied, build, ids, tmp_path):
    model = kc.kernelize(build(tie_word_embeddings=tied), quantize="int8")
    change(model)
    with kc.use(only="cpu_ref"):
        logits = model(ids, use_cache=False).logits
        assert_close(logits, model.model(ids, use_cache=False)[0] @ model.lm_head.weight.T, rtol=1e-4, atol=1e-4)
        if change is NEW_HEADS["shared layer"]:  # Transformers' own refusal, for the layer's norms
            with pytest.raises(RuntimeError, match="shared tensors"):
                model.save_pretrained(tmp_path)
        else:
            assert_close(again(model, tmp_path)(ids).logits, logits, rtol=1e-4, atol=1e-4)


@pytest.mark.parametrize("part", ["model", "model.layers.0", "model.layers.1.mlp.up_proj", "lm_head"])
def test_a_model_with_a_part_that_was_quantized_alone_saves(part, build, ids, tmp_path):
    model = build()
    kc.kernelize(model.get_submodule(part), quantize="int4")
    loaded = again(model, tmp_path)
    assert_close(loaded.state_dict(), model.state_dict(), **EXACT)
    with kc.use(only="cpu_ref"):  # which rounds no input
        assert_close(loaded(ids).logits, model(ids).logits, rtol=2e-4, atol=2e-4)


def test_a_model_that_is_given_a_quantized_part_saves_once_it_is_kernelized(build, ids, tmp_path):
    model = build()
    model.model.layers[0] = kc.kernelize(build().model.layers[0], quantize="int4")
    with pytest.raises(RuntimeError, match="a part of this model was quantized by itself"):
        model.save_pretrained(tmp_path / "refused")
    assert not list((tmp_path / "refused").glob("*.safetensors"))
    assert torch.equal(again(kc.kernelize(model), tmp_path)(ids).logits, model(ids).logits)


@pytest.mark.parametrize("size", ["1KB", "3KB", "10KB"])
def test_shards_that_part_a_weight_load_into_a_live_model(size, build, ids, tmp_path):
    model, other = kc.kernelize(build(), quantize="int4"), build()
    model.save_pretrained(tmp_path, max_shard_size=size)
    for parameter in other.parameters():
        parameter.normal_()
    transformers.trainer_utils.load_sharded_checkpoint(kc.kernelize(other, quantize="int4"), tmp_path)
    assert_close(other.state_dict(), model.state_dict(), **EXACT)


def test_a_part_saves_by_itself_and_loads_with_or_without_a_head(build, ids, tmp_path):
    model = kc.kernelize(build(tie_word_embeddings=True), quantize="int4")
    assert torch.equal(again(model.model, tmp_path / "base")(ids)[0], model.model(ids)[0])
    assert torch.equal(type(model).from_pretrained(tmp_path / "base")(ids).logits, model(ids).logits)
    model.save_pretrained(tmp_path / "whole")
    assert torch.equal(transformers.AutoModel.from_pretrained(tmp_path / "whole")(ids)[0], model.model(ids)[0])
    classifier = transformers.AutoModelForSequenceClassification.from_pretrained(tmp_path / "whole")
    assert torch.equal(classifier.model(ids)[0], model.model(ids)[0])
    assert type(classifier.score.weight) is nn.Parameter
    assert 0 < classifier.score.weight.std() < 0.1


def test_a_config_that_two_models_share_does_not_mark_the_float_one(build, ids, tmp_path):
    stock = build()
    kc.kernelize(type(stock)(stock.config), quantize="int8")
    assert torch.equal(again(stock, tmp_path)(ids).logits, stock(ids).logits)
    assert "quantization_config" not in (tmp_path / "config.json").read_text()


@pytest.mark.parametrize("part", ["the wrapper", "the model inside"])
def test_sentence_transformers_saves_and_loads_a_quantized_model(part, tmp_path):
    library = pytest.importorskip("sentence_transformers")
    texts = ["A river floods in spring.", "Rain"]
    try:
        model = library.SentenceTransformer("sentence-transformers/all-MiniLM-L6-v2", device="cpu")
    except OSError as error:
        pytest.skip(f"cannot fetch the model: {error!s:.200}")
    model.append(library.sentence_transformer.modules.Dense(384, 64))
    floats = model.encode(texts, convert_to_tensor=True)
    kc.kernelize(model if part == "the wrapper" else model[0].auto_model, quantize="int8")
    vectors = model.encode(texts, convert_to_tensor=True)
    assert 0.99 < torch.cosine_similarity(vectors, floats).min() < 1
    model.save(str(tmp_path))
    loaded = library.SentenceTransformer(str(tmp_path), device="cpu")
    assert_close(loaded.encode(texts, convert_to_tensor=True), vectors)


@pytest.mark.parametrize("options", [dict(max_shard_size=2000), dict(save_original_format=False), dict(variant="q")])
def test_the_options_of_saving_hold(options, build, ids, tmp_path):
    model = kc.kernelize(build(tie_word_embeddings=True), quantize="int4")
    model.save_pretrained(tmp_path, **options)
    loaded = type(model).from_pretrained(tmp_path, variant=options.get("variant"))
    assert_close(again(loaded, tmp_path / "second").state_dict(), model.state_dict(), **EXACT)


def test_a_state_dict_that_is_handed_to_save_pretrained_is_what_it_saves(build, tmp_path):
    model, other = (kc.kernelize(build(tie_word_embeddings=True), quantize="int8") for _ in range(2))
    other.load_state_dict({key: -each for key, each in build(tie_word_embeddings=True).state_dict().items()})
    assert_close(again(model, tmp_path, state_dict=other.state_dict()).state_dict(), other.state_dict(), **EXACT)


CASTS = {
    "scales": (lambda key: key.endswith("up_proj.weight_scales"), torch.bfloat16),
    "codes": (lambda key: key.endswith("up_proj.weight_codes"), torch.int8),
    "format": (lambda key: key.endswith("up_proj.weight"), torch.float16),
    "everything": (lambda key: True, torch.float16),
}


@pytest.mark.parametrize(("chosen", "dtype"), CASTS.values(), ids=CASTS)
def test_a_file_whose_tensors_were_cast_is_refused_and_the_tensor_is_named(chosen, dtype, build, tmp_path):
    model = kc.kernelize(build(), quantize="int8")
    model.save_pretrained(tmp_path)
    rewrite(tmp_path, lambda state: {key: each.to(dtype) if chosen(key) else each for key, each in state.items()})
    message = rf"\.weight\w* is {'floating' if dtype.is_floating_point else 'int8'}, expected"
    with pytest.raises(kc.ArgumentError, match=message):
        type(model).from_pretrained(tmp_path)
    with pytest.raises(RuntimeError, match=message):
        model.load_state_dict(safetensors.load_file(tmp_path / "model.safetensors"))


def test_a_checkpoint_from_a_later_release_is_refused(build, tmp_path):
    model = kc.kernelize(build(), quantize="int8")
    model.save_pretrained(tmp_path)
    config = json.loads((tmp_path / "config.json").read_text())
    config["quantization_config"]["version"] = 3
    (tmp_path / "config.json").write_text(json.dumps(config))
    with pytest.raises(kc.ArgumentError, match=r"has version 3, .* Upgrade kernel-core"):
        type(model).from_pretrained(tmp_path)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize(("family", "skip"), [("llama", ["*.down_proj"]), ("gpt2", []), ("bert", []), ("t5", ["o"])])
def test_quantizing_while_loading_gives_what_kernelize_gives(family, skip, dtype, build, tmp_path):
    kind = type(stock := build(family))
    stock.save_pretrained(tmp_path)
    expected = kc.kernelize(kind.from_pretrained(tmp_path, dtype=dtype), quantize="int4", skip=skip)
    model = kind.from_pretrained(tmp_path, dtype=dtype, quantization_config=Config(bits=4, skip=skip))
    assert_close(model.state_dict(), expected.state_dict(), **EXACT)
    assert kc.report(model) == kc.report(expected)
    assert_close(again(model, tmp_path / "saved").state_dict(), expected.state_dict(), **EXACT)


def test_quantizing_while_loading_holds_no_float_matrix_but_the_vocabularys(build, tmp_path, monkeypatch):
    kind = type(stock := build())
    stock.save_pretrained(tmp_path)
    held, assign = [], nn.Module.register_parameter

    def watch(module, name, parameter):
        if type(parameter) is nn.Parameter and parameter.ndim == 2 and not parameter.is_meta:
            held.append(module)
        assign(module, name, parameter)

    monkeypatch.setattr(nn.Module, "register_parameter", watch)
    model = kind.from_pretrained(tmp_path, quantization_config=Config(bits=4))
    assert set(held) & set(model.modules()) == {model.model.embed_tokens, model.lm_head}


def test_bad_input_while_loading_names_its_cause(build, tmp_path):
    for options, message in ((dict(bits=3), "'bits'.*8 or 4"), (dict(bits="4"), "'bits'"), (dict(skip=[1]), "'skip'")):
        with pytest.raises(kc.ArgumentError, match=message):
            Config(**options)
    kind = type(stock := build())
    stock.model.layers[1].mlp.up_proj.weight[3, 3] = torch.nan
    stock.save_pretrained(tmp_path)
    with pytest.raises(kc.ArgumentError, match="'lm_haed' matches no module"):
        kind.from_pretrained(tmp_path, quantization_config=Config(skip="lm_haed"))
    with pytest.raises(kc.ArgumentError, match=r"cannot quantize model.layers.1.mlp.up_proj: .*NaN"):
        kind.from_pretrained(tmp_path, quantization_config=Config())


def test_a_quantized_file_is_not_taken_for_another_width(build, tmp_path):
    model = kc.kernelize(build(), quantize="int8")
    model.save_pretrained(tmp_path)
    with pytest.warns(UserWarning, match="already has a `quantization_config`"):
        loaded = type(model).from_pretrained(tmp_path, quantization_config=Config(bits=4))
    assert_close(loaded.state_dict(), model.state_dict(), **EXACT)
