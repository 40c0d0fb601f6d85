"""Quantized experts, as first stored. Every later release must pass these tests: never write the samples again."""

import hashlib
import json
from pathlib import Path

import pytest
import torch

import kernel_core as kc

transformers = pytest.importorskip("transformers")
pytest.importorskip("kernel_core.hf_quantizer")
SAMPLES = Path(__file__).parent / "mixture-1"


def test_the_samples_are_the_bytes_that_were_written():
    digest = hashlib.sha256(b"".join(each.read_bytes() for each in sorted(SAMPLES.iterdir())))
    assert digest.hexdigest() == "2d0a1894999912b3cef04bc5349654c6326d0e4b83b525bdc0f3619c6a9f87e0"


@pytest.mark.parametrize("pickled", [False, True])
def test_a_mixture_with_int4_experts_in_one_layer_and_float_ones_in_the_other(pickled):
    model = transformers.AutoModelForCausalLM.from_pretrained(SAMPLES)
    first, second = (each.mlp for each in model.model.layers)
    if pickled:
        first.experts = torch.load(SAMPLES / "experts.pt", weights_only=False)
        first.experts.config = model.config  # its own names an implementation that Transformers 5.17 lacks
    assert (first.experts.gate_up_proj.bits, first.experts.gate_up_proj.shape) == (4, (3, 40, 32))
    assert type(second.experts.down_proj) is torch.nn.Parameter
    expected = json.loads((SAMPLES / "expected.json").read_text())
    with torch.no_grad(), kc.use(only="cpu_ref"):  # which rounds no input
        logits = model(torch.tensor([expected["input_ids"]])).logits[0, -1]
    torch.testing.assert_close(logits, torch.tensor(expected["logits"]), rtol=2e-4, atol=2e-4)
