"""Real checkpoints, from the Hugging Face cache or the hub."""

from pydoc_data.topics import topics

import pytest
import torch
from torch.testing import assert_close

import kernel_core as kc

pytestmark = pytest.mark.slow

transformers = pytest.importorskip("transformers")
SMOL = "HuggingFaceTB/SmolLM2-135M-Instruct"
TEXTS = [
    "The river rises in the hills to the north of the town, and for most of the year it is shallow enough to wade. "
    "In spring, when the snow melts, it floods the meadows on either side and the road has to be closed.",
    "The capital of France is",
]


def load(name, kind):
    """Not `local_files_only`: the examples cache some of a model's files, and a tokenizer would make do with those."""
    try:
        tokenizer = transformers.AutoTokenizer.from_pretrained(name, padding_side="left")
        model = getattr(transformers, kind).from_pretrained(name, dtype=torch.float32)
    except OSError as error:
        pytest.skip(f"cannot fetch {name}: {error!s:.200}")
    tokenizer.pad_token = tokenizer.pad_token or tokenizer.eos_token
    return model, tokenizer


@pytest.mark.parametrize(
    ("name", "kind"),
    [("distilbert/distilgpt2", "AutoModelForCausalLM"), ("sentence-transformers/all-MiniLM-L6-v2", "AutoModel")],
)
def test_a_trained_model_keeps_its_outputs(name, kind, traced):
    model, tokenizer = load(name, kind)
    inputs = [tokenizer(texts, return_tensors="pt", padding=True) for texts in (TEXTS, TEXTS[1:])]
    expected = [model(**each)[0] for each in inputs]
    kc.kernelize(model)
    for each, before in zip(inputs, expected, strict=True):
        out, calls = traced(model, **each)
        real = each["attention_mask"].bool()
        assert_close(out[0][real], before[real], rtol=1e-4, atol=1e-4)
        attends = {"norm_linear", "cached_attention"} if kind == "AutoModelForCausalLM" else {"norm_qkv", "attention"}
        assert calls.keys() == {"layer_norm", "linear", "linear_add", "feed_forward", *attends}


def test_smollm2_keeps_its_logits_and_its_text_and_answers_in_a_pipeline_when_quantized():
    model, tokenizer = load(SMOL, "AutoModelForCausalLM")
    inputs = tokenizer(TEXTS, return_tensors="pt", padding=True)
    real = inputs["attention_mask"].bool()
    expected = model(**inputs).logits[real]
    question = tokenizer(TEXTS[1], return_tensors="pt")
    tokens = model.generate(**question, max_new_tokens=4)
    kc.kernelize(model)
    assert_close(model(**inputs).logits[real], expected, rtol=1e-4, atol=3e-4)
    assert torch.equal(model.generate(**question, max_new_tokens=4), tokens)
    assert [entry.name for entry in kc.report(model).left] == ["model.embed_tokens"]

    kc.kernelize(model, freeze=True)
    assert_close(model(**inputs).logits[real], expected, rtol=1e-4, atol=3e-4)
    assert torch.equal(model.generate(**question, max_new_tokens=4), tokens)
    assert not kc.report(model).left

    kc.kernelize(model, quantize="int8")
    assert model.get_memory_footprint() < 145e6  # the size of llama.cpp's Q8_0 file
    ours, exact = model(**inputs).logits[real].log_softmax(-1), expected.log_softmax(-1)
    assert (exact.exp() * (exact - ours)).sum(-1).mean() < 0.008
    generator = transformers.pipeline("text-generation", model=model, tokenizer=tokenizer, device="cpu")
    assert "Paris" in generator(TEXTS[1], max_new_tokens=2, do_sample=False)[0]["generated_text"]


@pytest.mark.parametrize("name", ["openai-community/gpt2", "distilbert/distilgpt2"])
def test_int8_keeps_the_perplexity_of_a_model_with_outliers(name):
    model, tokenizer = load(name, "AutoModelForCausalLM")
    ids = tokenizer(" ".join(topics["execmodel"].split()), return_tensors="pt", verbose=False).input_ids[:, :256]
    before = model(ids, labels=ids)
    after = kc.kernelize(model, quantize="int8")(ids, labels=ids)
    assert abs((after.loss - before.loss).exp() - 1) < 0.015
    exact, ours = before.logits.log_softmax(-1), after.logits.log_softmax(-1)
    assert (exact.exp() * (exact - ours)).sum(-1).mean() < 0.003  # ten times that with a quantized head
    assert model.transformer.h[0].mlp.c_fc.weight.bits == 8
    assert {each.name for each in kc.report(model).left if "outliers" in each.detail} == {"lm_head", "transformer.wte"}
