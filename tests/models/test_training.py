"""Quantized models under PEFT, Trainer and sentence-transformers."""

import copy

import pytest
import torch
from torch import nn
from torch.testing import assert_close

import kernel_core as kc

transformers, peft = pytest.importorskip("transformers"), pytest.importorskip("peft")
CLOSE = dict(rtol=2e-4, atol=2e-4)


def lora(**options):
    return peft.LoraConfig(**dict(r=4, target_modules=["q_proj", "down_proj"]) | options)


def quantized_names(model):
    return {name.removesuffix(".weight_codes") for name in model.state_dict() if name.endswith("_codes")}


def exact_logits(model, ids):
    with kc.use(only="cpu_ref"):  # which rounds no input
        return model(input_ids=ids).logits


def as_float(model, stock):
    """`stock`, with the values that the quantized model's weights stand for."""
    for name, parameter in model.named_parameters():
        stock.get_parameter(name).copy_(parameter)
    return stock


def train(model, ids, labels, steps=8):
    """Gives the losses, and the names of the parameters that changed."""
    before = {name: each.clone() for name, each in model.named_parameters()}
    optimizer, losses = torch.optim.Adam([each for each in model.parameters() if each.requires_grad], lr=1e-2), []
    for _ in range(steps):
        with torch.enable_grad():
            (loss := model(input_ids=ids, labels=labels).loss).backward()
        optimizer.step()
        optimizer.zero_grad()
        losses.append(loss.item())
    return losses, {name for name, each in model.named_parameters() if not torch.equal(each, before[name])}


def trainer_for(model, ids, folder, **options):
    arguments = transformers.TrainingArguments(
        folder, max_steps=4, learning_rate=1e-2, use_cpu=True, report_to=[], disable_tqdm=True, **options
    )
    return transformers.Trainer(model, arguments, train_dataset=[dict(input_ids=ids[0], labels=ids[0])] * 2)


ADAPTERS = {
    "lora": lora,
    "dora": lambda: lora(use_dora=True),
    "all-linear": lambda: lora(target_modules="all-linear"),
    "embedding": lambda: lora(target_modules=["embed_tokens", "lm_head"]),
    "ia3": lambda: peft.IA3Config(task_type="CAUSAL_LM"),
    "loha": lambda: peft.LoHaConfig(r=4, target_modules=["q_proj"]),
}


@pytest.mark.parametrize("first", ["adapter", "quantization"])
@pytest.mark.parametrize("config", ADAPTERS.values(), ids=ADAPTERS)
@pytest.mark.filterwarnings("ignore:Setting `save_embedding_layers`")
def test_an_adapter_stays_float_trains_and_loads_onto_either_base(config, first, build, ids, tmp_path):
    if first == "adapter":
        model = kc.kernelize(peft.get_peft_model(build(), config()), quantize="int8")
    else:
        model = peft.get_peft_model(kc.kernelize(build(), quantize="int8"), config())
    learning = {name for name, each in peft.get_peft_model(build(), config()).named_parameters() if each.requires_grad}
    losses, changed = train(model, ids, ids)
    assert changed == learning
    assert losses[-1] < losses[0]
    assert len(quantized_names(model)) == 16

    model.save_pretrained(tmp_path)
    logits = model(input_ids=ids).logits
    again = peft.PeftModel.from_pretrained(kc.kernelize(build(), quantize="int8"), tmp_path)
    assert_close(exact_logits(again, ids), exact_logits(model, ids), **CLOSE)
    model.save_pretrained(tmp_path, save_embedding_layers=False)
    on_floats = peft.PeftModel.from_pretrained(build(), tmp_path)(input_ids=ids).logits
    assert (on_floats - logits).norm() < 0.1 * logits.norm() < (build()(ids).logits - logits).norm()


@pytest.mark.parametrize("config", ADAPTERS.values(), ids=ADAPTERS)
@pytest.mark.parametrize("safe_merge", [False, True])
@pytest.mark.filterwarnings("ignore:a quantized weight was written to")
def test_merging_keeps_the_outputs_and_the_result_saves(config, safe_merge, build, ids, tmp_path):
    model = peft.get_peft_model(kc.kernelize(build(), quantize="int4"), config())
    train(model, ids, ids, steps=2)
    expected = exact_logits(model, ids)
    merged = model.merge_and_unload(safe_merge=safe_merge)
    assert_close(exact_logits(merged, ids), expected, **CLOSE)
    for step in ("merged", "rounded again"):
        merged.save_pretrained(tmp_path / step)
        assert_close(
            exact_logits(type(merged).from_pretrained(tmp_path / step), ids), exact_logits(merged, ids), **CLOSE
        )
        assert len(quantized_names(kc.kernelize(merged, quantize="int4"))) == 16


@pytest.mark.parametrize(("family", "targets"), [("gpt2", ["c_attn"]), ("llama", ["q_proj"])])
@pytest.mark.filterwarnings("ignore:fan_in_fan_out")
def test_an_adapter_follows_the_float_models_loss_curve(family, targets, build, ids):
    model = kc.kernelize(build(family), quantize="int4")
    curves = []
    for base in (as_float(model, build(family)), model):
        torch.manual_seed(0)
        with kc.use(only="cpu_ref"):
            curves.append(train(peft.get_peft_model(base, lora(target_modules=targets)), ids, ids)[0])
    assert_close(*curves, rtol=1e-3, atol=0)


@pytest.mark.parametrize(
    ("family", "kind", "head", "target"),
    [
        ("llama", "LlamaForSequenceClassification", "score", "q_proj"),
        ("bert", "BertForSequenceClassification", "classifier", "query"),
        ("t5", "T5ForSequenceClassification", "classification_head", "q"),
    ],
)
def test_a_classifiers_head_stays_float_and_learns(family, kind, head, target, build):
    config = build(family).config
    model = kc.kernelize(getattr(transformers, kind)(config).eval(), quantize="int4")
    assert not any(name.startswith(head) for name in quantized_names(model))
    assert "it is a task head" in str(kc.report(model))
    model = peft.get_peft_model(model, lora(task_type="SEQ_CLS", target_modules=[target], modules_to_save=[head]))
    ids = torch.tensor([[5, 6, config.eos_token_id or 7], [8, 9, config.eos_token_id or 7]])
    losses, changed = train(model, ids, torch.tensor([0, 1]))
    assert any(head in name and name.endswith("weight") for name in changed)
    assert losses[-1] < 0.9 * losses[0]


@pytest.mark.parametrize("first", ["adapter", "quantization"])
def test_a_module_that_peft_is_to_save_learns(first, build, ids, tmp_path):
    config = lora(modules_to_save=["embed_tokens", "lm_head", "up_proj"])
    if first == "adapter":
        model = kc.kernelize(peft.get_peft_model(build(), config), quantize="int8")
    else:
        model = peft.get_peft_model(kc.kernelize(build(), quantize="int8"), config)
    assert sum("modules_to_save" in name for name in train(model, ids, ids)[1]) == 4
    model.save_pretrained(tmp_path)
    again = peft.PeftModel.from_pretrained(kc.kernelize(build(), quantize="int8"), tmp_path)
    assert_close(exact_logits(again, ids), exact_logits(model, ids), **CLOSE)


def test_an_adapter_of_the_users_own_stays_float():
    torch.manual_seed(0)
    model = nn.Sequential(nn.Linear(64, 64).requires_grad_(False), nn.Linear(64, 4), nn.Linear(4, 64))
    assert quantized_names(kc.kernelize(model, quantize="int8")) == {"0"}
    assert "it is set to learn" in str(kc.report(model))


def test_transformers_own_adapter_methods_work(build, ids, tmp_path):
    model = kc.kernelize(build(), quantize="int8")
    model.save_pretrained(tmp_path / "base")
    model.add_adapter(lora())
    assert len(train(model, ids, ids)[1]) == 8
    model.save_pretrained(tmp_path / "adapter")
    again = type(model).from_pretrained(tmp_path / "base")
    again.load_adapter(str(tmp_path / "adapter"))
    assert_close(exact_logits(again, ids), exact_logits(model, ids), **CLOSE)
    assert len(quantized_names(again)) == 16


@pytest.mark.parametrize("how", ["kernelized", "loaded", "copied", "in a wrapper"])
def test_trainer_refuses_a_quantized_model_with_nothing_to_train(how, build, ids, tmp_path):
    model = build()
    model = kc.kernelize(nn.Sequential(model) if how == "in a wrapper" else model, quantize="int8")
    if how == "loaded":
        model.save_pretrained(tmp_path)
        model = type(model).from_pretrained(tmp_path)
    with pytest.raises(ValueError, match="purely quantized"):
        trainer_for(copy.deepcopy(model) if how == "copied" else model, ids, tmp_path)


class Wrapper(nn.Module):
    def __init__(self, inner, scaled):
        super().__init__()
        self.inner, self.gain = inner, nn.Parameter(torch.ones(()), requires_grad=scaled)

    def forward(self, input_ids, labels):
        return {"loss": self.gain * self.inner(input_ids, labels=labels).loss}


def test_so_it_does_inside_a_wrapper_with_nothing_of_its_own_or_when_quantized_late(build, ids, tmp_path):
    late, model = trainer_for(build(), ids, tmp_path), kc.kernelize(build(), quantize="int8")
    kc.kernelize(late.model, quantize="int8")
    with torch.enable_grad():
        for trainer in (late, trainer_for(Wrapper(model, scaled=False), ids, tmp_path)):
            with pytest.raises(ValueError, match="purely quantized"):
                trainer.train()
        trainer_for(wrapper := Wrapper(model, scaled=True), ids, tmp_path, save_strategy="no").train()
    assert wrapper.gain < 1


def test_quantizing_again_spares_an_adapter_of_ones_own_and_takes_a_layer_that_was_skipped(build):
    model = kc.kernelize(build(), quantize="int8", skip="layers.0.mlp.up_proj")
    mlp = model.model.layers[1].mlp
    mlp.down_proj = nn.Sequential(mlp.down_proj, nn.Linear(32, 32))
    kc.kernelize(model, quantize="int8", skip="model.norm")
    assert mlp.down_proj[1].weight.requires_grad
    assert "model.layers.0.mlp.up_proj" in quantized_names(model)


@pytest.mark.parametrize("first", ["adapter", "quantization"])
def test_trainer_trains_an_adapter_with_checkpointing_and_resumes(first, build, ids, tmp_path):
    def fresh():
        if first == "adapter":
            return kc.kernelize(peft.get_peft_model(build().bfloat16(), lora(task_type="CAUSAL_LM")), quantize="int4")
        model = peft.prepare_model_for_kbit_training(kc.kernelize(build().bfloat16(), quantize="int4"))
        return peft.get_peft_model(model, lora(task_type="CAUSAL_LM"))

    model, resumed = fresh(), fresh()
    before = model(input_ids=ids, labels=ids).loss
    with torch.enable_grad():
        options = dict(gradient_checkpointing=True, save_steps=2)
        trainer_for(model, ids, tmp_path, **options).train()
        trainer_for(resumed, ids, tmp_path, **options).train(str(tmp_path / "checkpoint-2"))
    assert model.eval()(input_ids=ids, labels=ids).loss < before
    assert_close(resumed.state_dict(), model.state_dict())
    assert len(quantized_names(model)) == 16


def test_parameters_are_counted_as_before_and_memory_as_it_is(build):
    model = build(tie_word_embeddings=True)
    counts, size = (model.num_parameters(), model.num_parameters(exclude_embeddings=True)), model.get_memory_footprint()
    kc.kernelize(model, quantize="int4")
    assert (model.num_parameters(), model.num_parameters(exclude_embeddings=True)) == counts
    assert model.num_parameters(only_trainable=True) == 5 * 32
    assert model.get_memory_footprint() < size / 4


def test_dequantize_gives_a_float_model_that_trains(build, ids, tmp_path):
    model = kc.kernelize(build(tie_word_embeddings=True), quantize="int4")
    expected = exact_logits(model, ids)
    model = model.dequantize()
    assert {type(each) for each in model.parameters()} == {nn.Parameter}
    assert model.lm_head.weight is model.model.embed_tokens.weight
    model.save_pretrained(tmp_path)
    assert "quantization_config" not in (tmp_path / "config.json").read_text()
    assert_close(type(model).from_pretrained(tmp_path)(ids).logits, expected, **CLOSE)
    trainer_for(model, ids, tmp_path)
    assert train(model, ids, ids)[1] == dict(model.named_parameters()).keys()


@pytest.mark.parametrize("tied", [False, True])
@pytest.mark.filterwarnings("ignore:a quantized weight was written to")
def test_the_vocabulary_can_grow(tied, build, ids, tmp_path):
    model = kc.kernelize(build(tie_word_embeddings=tied), quantize="int8")
    expected = exact_logits(model, ids)
    model.resize_token_embeddings(110)
    logits = exact_logits(model, torch.cat((ids, torch.tensor([[105]])), 1))
    assert logits.shape == (1, 9, 110)
    assert_close(logits[:, :8, :100], expected, **CLOSE)
    assert (model.lm_head.weight is model.model.embed_tokens.weight) == tied
    model.save_pretrained(tmp_path)
    assert_close(exact_logits(type(model).from_pretrained(tmp_path), ids), logits[:, :8], **CLOSE)
