"""Real checkpoints, from the Hugging Face cache or the hub."""

import pytest
import torch
from torch.testing import assert_close

import kernel_core as kc

transformers = pytest.importorskip("transformers")
SMOL = "HuggingFaceTB/SmolLM2-135M-Instruct"
TEXTS = [
    "The river rises in the hills to the north of the town, and for most of the year it is shallow enough to wade. "
    "In spring, when the snow melts, it floods the meadows on either side and the road has to be closed.",
    "The capital of France is",
]


def load(name, kind):
    for local in (True, False):
        try:
            tokenizer = transformers.AutoTokenizer.from_pretrained(name, padding_side="left", local_files_only=local)
            model = getattr(transformers, kind).from_pretrained(name, dtype=torch.float32, local_files_only=local)
        except OSError as error:
            reason = str(error)
        else:
            tokenizer.pad_token = tokenizer.pad_token or tokenizer.eos_token
            return model, tokenizer
    return pytest.skip(f"cannot fetch {name}: {reason:.200}")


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
        assert calls.keys() == {"layer_norm", "linear", "attention"}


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

    kc.kernelize(model, quantize="int8")
    assert model.get_memory_footprint() < 145e6  # the size of llama.cpp's Q8_0 file
    ours, exact = model(**inputs).logits[real].log_softmax(-1), expected.log_softmax(-1)
    assert (exact.exp() * (exact - ours)).sum(-1).mean() < 0.008
    generator = transformers.pipeline("text-generation", model=model, tokenizer=tokenizer, device="cpu")
    assert "Paris" in generator(TEXTS[1], max_new_tokens=2, do_sample=False)[0]["generated_text"]
