"""A pickled model with replayed layers. Every later release must pass these tests: never write the sample again."""

import hashlib
import json
from pathlib import Path

import pytest
import torch

import kernel_core as kc

SAMPLE = Path(__file__).parent / "replayed-1"


def test_the_sample_is_the_bytes_that_were_written():
    digest = hashlib.sha256(b"".join(each.read_bytes() for each in sorted(SAMPLE.iterdir())))
    assert digest.hexdigest() == "59b058c5e662ca76bae6f9d28c049f2472f70b8cab5b7b0bd08567fbc8c18bd2"


def test_it_gives_the_stock_logits_and_is_replayed():
    pytest.importorskip("transformers")
    pytest.importorskip("kernels", reason="the sample holds an object of Transformers that 5.17 lacks")
    model = torch.load(SAMPLE / "model.pt", weights_only=False)
    expected = json.loads((SAMPLE / "expected.json").read_text())
    with torch.no_grad():
        logits = model(torch.tensor([expected["input_ids"]])).logits[0, -1]
    torch.testing.assert_close(logits, torch.tensor(expected["logits"]), rtol=1e-4, atol=1e-4)
    details = {each.kind: each.detail for each in kc.report(model).replaced}
    assert details["layer"].startswith("replayed as")
    assert (details["norm"], details["gated MLP"]) == ("rms_norm", "gated_activation, silu")
