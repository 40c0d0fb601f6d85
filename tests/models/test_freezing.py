"""`kernelize(model, freeze=True)` on whole models."""

import copy

import pytest
import torch
from torch import nn
from torch.testing import assert_close

import kernel_core as kc

CLOSE = dict(rtol=2e-4, atol=2e-4)


def frozen_names(model):
    return {each.name for each in kc.report(model).replaced if "frozen" in each.detail}


def linear_names(model):
    return {each.name for each in kc.report(model).replaced if each.kind == "linear"}


@pytest.mark.parametrize("family", ["llama", "phi3", "gpt2", "bert", "t5"])
def test_every_linear_layer_is_packed_once_and_the_outputs_stay(family, build, ids, packing):
    model, inputs = build(family), dict(input_ids=ids) | (dict(decoder_input_ids=ids) if family == "t5" else {})
    expected = model(**inputs).logits
    kc.kernelize(model, freeze=True)
    for _ in range(2):
        assert_close(model(**inputs).logits, expected, **CLOSE)
    assert frozen_names(model) >= linear_names(model)
    assert packing.calls == 2 * packing.packs == 2 * len(linear_names(model))


@pytest.mark.parametrize("quantize", [None, "int8"])
def test_the_fast_route_hands_frozen_weights_to_the_blocks(quantize, build, ids, add_backend):
    seen = []

    def declines(call):
        seen.extend(spec.frozen for name, spec in call.arguments.items() if name.endswith(("q_weight", "up_weight")))
        return False

    add_backend("acme", *(kc.Kernel(op, lambda **_: None, accepts=declines) for op in ("attention_block", "mlp_block")))
    expected = kc.kernelize(build(), quantize=quantize).generate(ids, max_new_tokens=4)
    seen.clear()
    model = kc.kernelize(build(), quantize=quantize, freeze=True)
    with kc.use(prefer="acme"):
        assert torch.equal(model.generate(ids, max_new_tokens=4), expected)
    assert set(seen) == {True}


def test_generation_uses_the_packs_and_follows_writes_and_loads(build, ids, packing):
    model, stock = (build(tie_word_embeddings=True) for _ in range(2))
    kc.kernelize(model, freeze=True)

    def same_logits(packs):
        options = dict(min_new_tokens=3, max_new_tokens=3, return_dict_in_generate=True, output_logits=True)
        packing.packs = packing.calls = 0
        assert_close(model.generate(ids, **options).logits, stock.generate(ids, **options).logits, **CLOSE)
        assert (packing.packs, packing.calls) == (packs, 3 * 15)

    same_logits(15)
    same_logits(0)
    for each in (model, stock):
        each.model.embed_tokens.weight[ids[0, -1]] *= -1
        each.model.layers[0].mlp.down_proj.weight.data.mul_(0.5)
        each.model.layers[1].self_attn.k_proj.weight.data = torch.ones(16, 32)
    same_logits(3)
    for assign in (False, True):
        stock.load_state_dict({name: each.flip(0) for name, each in stock.state_dict().items()})
        model.load_state_dict(stock.state_dict(), assign=assign)
        same_logits(15)


def test_a_tied_table_is_held_once_and_a_lookup_does_not_copy_it(build, ids):
    model = kc.kernelize(build(tie_word_embeddings=True, vocab_size=4000), freeze=True)
    table = model.model.embed_tokens
    assert table.weight is model.lm_head.weight
    assert frozen_names(model) == linear_names(model) | {"model.embed_tokens"}
    with torch.profiler.profile(profile_memory=True) as profile:
        table(ids), table.weight[ids], torch.embedding(table.weight, ids), model.state_dict()
    assert 0 < max(each.cpu_memory_usage for each in profile.events()) < table.weight.nbytes / 10


def test_a_tie_to_a_layer_outside_the_frozen_part_holds(build, ids):
    model, stock = (build(tie_word_embeddings=True) for _ in range(2))
    kc.kernelize(model.lm_head, freeze=True)
    for each in (model, stock):
        each.model.embed_tokens.weight.mul_(2)
    assert_close(model.double()(ids).logits, stock.double()(ids).logits, **CLOSE)
    assert model.lm_head.weight is model.model.embed_tokens.weight


@pytest.mark.parametrize("tied", [False, True])
@pytest.mark.parametrize("size", [90, 120])
def test_resizing_and_tying_embeddings_take_effect(tied, size, build, ids, packing):
    model, stock = kc.kernelize(build(tie_word_embeddings=tied), freeze=True), build(tie_word_embeddings=tied)
    model(ids := ids % 90)
    for each in (model, stock):
        torch.manual_seed(0)
        each.resize_token_embeddings(size)
    assert_close(model(ids).logits, stock(ids).logits, **CLOSE)
    kc.kernelize(model, freeze=True)
    for each in (model, stock):
        each.config.tie_word_embeddings = True
        each.tie_weights()
        each.get_input_embeddings().weight.data[-1] = 1
    assert_close(model(ids).logits, stock(ids).logits, **CLOSE)


@pytest.mark.parametrize("family", ["llama", "gpt2", "MixtralForCausalLM"])
def test_it_saves_the_checkpoint_that_the_stock_model_saves(family, build, tmp_path):
    stock = build(family, tie_word_embeddings=True)
    model = kc.kernelize(copy.deepcopy(stock), freeze=True)
    for name, each in (("frozen", model), ("stock", stock)):
        each.save_pretrained(tmp_path / name)
    ours, theirs = (
        {each.name: each.read_bytes() for each in (tmp_path / name).iterdir()} for name in ("frozen", "stock")
    )
    assert ours == theirs
    assert not getattr(model, "is_quantized", False)


def test_safetensors_saves_and_loads_a_tied_model(build, ids, tmp_path):
    safetensors = pytest.importorskip("safetensors.torch")
    model, other = (kc.kernelize(build(tie_word_embeddings=True), freeze=True) for _ in range(2))
    model.lm_head.weight.neg_()
    safetensors.save_model(model, tmp_path / "model.safetensors")
    safetensors.load_model(other, tmp_path / "model.safetensors")
    assert torch.equal(other(ids).logits, model(ids).logits)


@pytest.mark.parametrize("family", ["llama", "gpt2"])
@pytest.mark.parametrize("steps", [["both"], ["quantize", "freeze"], ["freeze", "quantize"]], ids="-".join)
def test_it_combines_with_quantization_in_any_order(family, steps, build, ids, packing, tmp_path):
    options = dict(quantize=dict(quantize="int4"), freeze=dict(freeze=True), both=dict(quantize="int4", freeze=True))
    model, quantized = build(family), kc.kernelize(build(family), quantize="int4")
    for step in steps:
        kc.kernelize(model, **options[step])
    with kc.use(only="cpu_ref"):  # which rounds no input
        expected = quantized(ids).logits
    assert_close(model(ids).logits, expected, **CLOSE)
    assert packing.packs == len(linear_names(model))
    model.save_pretrained(tmp_path)
    assert_close(type(model).from_pretrained(tmp_path).state_dict(), quantized.state_dict(), rtol=0, atol=0)
    assert_close(kc.restore(model).state_dict(), quantized.state_dict(), rtol=0, atol=0)
    assert not frozen_names(model)


def test_a_second_call_keeps_layers_frozen_unless_it_skips_them(build, ids, packing):
    model = kc.kernelize(build(tie_word_embeddings=True), freeze=True, skip=["lm_head", "layers.0"])
    names = frozen_names(model)
    assert len(names) == 7
    assert all(".layers.1." in name for name in names)
    model(ids)
    for options in ({}, dict(freeze=True)):
        kc.kernelize(model, **options)(ids)
        assert (frozen_names(model), packing.packs) == (names, 7)
    kc.kernelize(model, skip="up_proj")
    assert frozen_names(model) == names - {"model.layers.1.mlp.up_proj"}
    assert type(model.model.layers[1].mlp.up_proj.weight) is nn.Parameter


@pytest.mark.parametrize("family", ["llama", "gpt2"])
def test_restore_gives_the_parameters_back_as_they_were(family, build, ids):
    def described(model):
        parameters = model.named_parameters(remove_duplicate=False)
        held = {name: vars(each).keys() for name, each in model.named_modules()}
        return held, {name: (type(each), each.requires_grad, each.stride(), vars(each)) for name, each in parameters}

    model, stock = build(family), build(family)
    for each in (model, stock):
        [weight for weight in each.parameters() if weight.ndim == 2][3].requires_grad_(False)
    kc.kernelize(model, freeze=True).load_state_dict(stock.state_dict(), assign=True)
    model = kc.restore(copy.deepcopy(model))
    assert described(model) == described(stock)
    assert_close(model.state_dict(), stock.state_dict(), rtol=0, atol=0)
    assert torch.equal(model(ids).logits, stock(ids).logits)


def test_a_call_that_is_interrupted_changes_nothing(monkeypatch):
    model, swap = nn.Sequential(*(nn.Linear(8, 8) for _ in range(3))), torch.utils.swap_tensors
    before, turns = copy.deepcopy(model.state_dict()), iter([False, False, True])

    def interrupted(old, new):
        if next(turns, False):
            raise KeyboardInterrupt
        swap(old, new)

    monkeypatch.setattr(torch.utils, "swap_tensors", interrupted)
    with pytest.raises(KeyboardInterrupt):
        kc.kernelize(model, freeze=True)
    assert all(type(each) is nn.Parameter and each.requires_grad for each in model.parameters())
    assert_close(model.state_dict(), before, rtol=0, atol=0)


def test_freeze_takes_only_true_or_false():
    with pytest.raises(kc.ArgumentError, match="argument 'freeze'"):
        kc.kernelize(nn.Linear(2, 2), freeze="lm_head")


def test_a_half_model_keeps_its_float32_layers(build, ids):
    stock = build("t5").bfloat16()
    for name, module in stock.named_modules():
        if name.endswith(".wo"):
            module.float()
    plain, model = kc.kernelize(copy.deepcopy(stock)), kc.kernelize(stock, freeze=True)
    assert torch.equal(*(each(ids, decoder_input_ids=ids).logits for each in (model, plain)))


@pytest.mark.slow
@pytest.mark.parametrize("family", ["llama", "gpt2"])
def test_a_compiled_model_packs_once(family, build, ids, packing):
    model = build(family, tie_word_embeddings=True, **{"n_layer" if family == "gpt2" else "num_hidden_layers": 1})
    expected = model(ids).logits
    compiled = torch.compile(kc.kernelize(model, freeze=True), fullgraph=True, backend="aot_eager")
    for each in (compiled, compiled, model):
        assert_close(each(ids, use_cache=False).logits, expected, **CLOSE)
    assert packing.calls == 3 * packing.packs == 3 * len(linear_names(model))


@pytest.mark.parametrize("first", ["adapter", "freezing"])
@pytest.mark.parametrize("safe_merge", [False, True])
def test_an_adapter_goes_on_learning_and_its_merge_takes_effect(first, safe_merge, build, ids, packing):
    peft = pytest.importorskip("peft")
    config = peft.LoraConfig(r=4, target_modules=["q_proj", "down_proj"], modules_to_save=["lm_head"])
    if first == "adapter":
        model = kc.kernelize(peft.get_peft_model(build(), config), freeze=True)
        assert any(each.detail == "not frozen: it is part of an adapter" for each in kc.report(model).left)
    else:
        model = peft.get_peft_model(kc.kernelize(build(), freeze=True), config)
    learning = {name for name, each in peft.get_peft_model(build(), config).named_parameters() if each.requires_grad}
    before = model(input_ids=ids).logits
    with torch.enable_grad():
        model(input_ids=ids, labels=ids).loss.backward()
    assert {name for name, each in model.named_parameters() if each.grad is not None} == learning
    torch.optim.SGD(model.parameters(), lr=1).step()
    expected = model(input_ids=ids).logits
    assert not torch.allclose(expected, before, **CLOSE)
    packing.packs = 0
    merged = model.merge_and_unload(safe_merge=safe_merge)
    assert_close(merged(ids).logits, expected, **CLOSE)
    assert packing.packs == 4
    assert not kc.restore(merged).model.layers[0].mlp.up_proj.weight.requires_grad  # as PEFT left it


def test_a_task_head_is_left_to_learn(build):
    model = kc.kernelize(build("vit"), freeze=True)
    assert linear_names(model) - frozen_names(model) == {"classifier"}
    assert model.classifier.weight.requires_grad


def test_trainer_refuses_a_model_with_nothing_to_learn(build, ids, tmp_path):
    transformers = pytest.importorskip("transformers")
    arguments = transformers.TrainingArguments(tmp_path, max_steps=1, use_cpu=True, report_to=[], disable_tqdm=True)
    data = [dict(input_ids=ids[0], labels=ids[0])]
    with torch.enable_grad(), pytest.raises(ValueError, match=r"freeze=True"):
        transformers.Trainer(kc.kernelize(build(), freeze=True), arguments, train_dataset=data).train()


def advice(model):
    return {each.name: each.detail.partition("; ")[2] for each in kc.report(model).replaced if "freeze=" in each.detail}


@pytest.mark.parametrize("quantize", [None, "int8"])
def test_the_report_says_where_freezing_would_let_a_better_kernel_run(quantize, build, packing):
    model = kc.kernelize(build("vit"), quantize=quantize)
    assert advice(model) == dict.fromkeys(linear_names(model) - {"classifier"}, "freeze=True would let acme/packed run")
    with kc.use(disable="acme"):
        assert not any("acme" in each for each in advice(model).values())
    assert not advice(kc.kernelize(model, freeze=True))
    assert packing.packs == 0


def test_the_report_asks_the_models_registry_about_few_rows_and_many():
    def kernel(name, accepts):
        return kc.Kernel("linear", lambda x, weight, bias: x, name=name, prepare={"weight": torch.t}, accepts=accepts)

    registry = [
        kernel("few", lambda call: call["x"].numel() == 8 and call["weight"].shape[0] == 4),
        kernel("many", lambda call: call["x"].numel() > 8 and call["weight"].shape[0] == 4),
    ]
    model = kc.kernelize(nn.Sequential(nn.Linear(8, 4), nn.Linear(4, 2)), kernel_registry=registry)
    with kc.use(only="cpu_ref"):
        assert advice(model) == {
            "0": "freeze=True would let scope/few (for 1 row) and scope/many (for 8 or 256 rows) run"
        }
