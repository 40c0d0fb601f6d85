"""Pickled frozen weights and models. Every later release must open them: never write the samples again."""

import hashlib
import json
from pathlib import Path

import pytest
import torch
from torch.testing import assert_close

import kernel_core as kc

SAMPLES = Path(__file__).parent / "frozen-1"


def test_the_samples_are_the_bytes_that_were_written():
    digest = hashlib.sha256(b"".join(each.read_bytes() for each in sorted(SAMPLES.iterdir())))
    assert digest.hexdigest() == "9582051638b3d8563ed284b90d318989faa7d221b839656cc7f3a49305f8e9b6"


def test_frozen_weights_open_with_weights_only():
    weights = torch.load(SAMPLES / "weights.pt", weights_only=True)
    values = (torch.arange(16 * 32.0).view(16, 32) % 23 - 11) / 8
    assert {type(each) for each in weights.values()} == {kc.FrozenWeight}
    assert torch.equal(weights["float"].thaw(), values)
    assert_close(weights["int8"].thaw().dequantize(), values, rtol=0, atol=11 / 8 / 127)


@pytest.mark.parametrize(("name", "op"), [("gpt2", "linear"), ("gpt2-int8", "quantized_linear")])
def test_a_frozen_model_with_transposed_and_tied_weights(name, op):
    pytest.importorskip("transformers")
    model = torch.load(SAMPLES / f"{name}.pt", weights_only=False)
    expected = json.loads((SAMPLES / "expected.json").read_text())
    with torch.no_grad(), kc.use(only="cpu_ref"), kc.trace() as trace:  # which rounds no input
        logits = model(torch.tensor(expected["input_ids"])).logits[0, -1]
    assert_close(logits, torch.tensor(expected[name]), rtol=2e-4, atol=2e-4)
    assert op in {record.op for record in trace.records}
    assert model.lm_head.weight is model.transformer.wte.weight
    assert sum("frozen" in each.detail for each in kc.report(model).replaced) == 6
    assert kc.restore(model).transformer.h[0].mlp.c_fc.weight.requires_grad == (op == "linear")
