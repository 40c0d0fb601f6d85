"""A quantized model that the first release saved. Every later release must load it: never write the sample again."""

import hashlib
import json
from pathlib import Path

import pytest
import torch

import kernel_core as kc

SAMPLE = Path(__file__).parent / "checkpoint-1"


def test_the_sample_is_the_released_bytes():
    digest = hashlib.sha256(b"".join(each.read_bytes() for each in sorted(SAMPLE.iterdir())))
    assert digest.hexdigest() == "1e800ed82c849bfcf0b71f69f12bafd9753032b10b2d88068f41030cbff551fa"


def test_it_loads_and_gives_the_logits_of_a_float_model_with_its_rounded_weights():
    transformers = pytest.importorskip("transformers")
    import kernel_core.hf_quantizer  # noqa: F401

    model = transformers.AutoModelForCausalLM.from_pretrained(SAMPLE)
    mlp = model.model.layers[0].mlp
    assert model.lm_head.weight is model.model.embed_tokens.weight
    assert (model.lm_head.weight.bits, mlp.up_proj.weight.bits) == (8, 4)
    assert isinstance(mlp.down_proj.weight, torch.nn.Parameter)
    expected = json.loads((SAMPLE / "expected.json").read_text())
    with torch.no_grad(), kc.use(only="cpu_ref"):  # which rounds no input
        logits = model(torch.tensor([expected["input_ids"]])).logits[0, -1]
    torch.testing.assert_close(logits, torch.tensor(expected["logits"]), rtol=2e-4, atol=2e-4)
