"""A pickled model with a fused loss. Every later release must pass these tests: never write the sample again."""

import hashlib
import json
from pathlib import Path

import pytest
import torch

import kernel_core as kc

SAMPLE = Path(__file__).parent / "fused-loss-1"


def test_the_sample_is_the_bytes_that_were_written():
    digest = hashlib.sha256(b"".join(each.read_bytes() for each in sorted(SAMPLE.iterdir())))
    assert digest.hexdigest() == "2e0f928380cb0cef8233cadd3b9e1ac762aa09a6d6fcabca1abe8312c4f632ed"


def test_it_gives_the_stock_loss_fused():
    pytest.importorskip("transformers")
    pytest.importorskip("kernels", reason="the sample was written by a Transformers later than 5.17")
    model = torch.load(SAMPLE / "model.pt", weights_only=False)
    expected = json.loads((SAMPLE / "expected.json").read_text())
    ids = torch.tensor([expected["input_ids"]])
    assert model(ids, labels=ids).loss.item() == pytest.approx(expected["loss"], rel=1e-5)
    assert "the last loss was fused" in str(kc.report(model))
