"""A classifier that the first release quantized, head and all. Never write the sample again."""

import hashlib
import json
from pathlib import Path

import pytest
import torch

import kernel_core as kc

SAMPLE = Path(__file__).parent / "classifier-1"


def assert_gives_the_samples_logits(model):
    expected = json.loads((SAMPLE / "expected.json").read_text())
    with torch.no_grad(), kc.use(only="cpu_ref"):  # which rounds no input
        logits = model(torch.tensor(expected["input_ids"])).logits[0]
    torch.testing.assert_close(logits, torch.tensor(expected["logits"]), rtol=2e-4, atol=2e-4)


def test_the_sample_is_the_released_bytes():
    digest = hashlib.sha256(b"".join(each.read_bytes() for each in sorted(SAMPLE.iterdir())))
    assert digest.hexdigest() == "516e45c05e422db9bd3592384f38488d49bd432aea84676f9a2c66dba23bc112"


def test_it_loads_with_its_quantized_head():
    transformers = pytest.importorskip("transformers")
    import kernel_core.hf_quantizer  # noqa: F401

    model = transformers.AutoModelForSequenceClassification.from_pretrained(SAMPLE)
    assert model.score.weight.bits == 4
    assert_gives_the_samples_logits(model)


def test_its_state_dict_loads_into_a_model_that_is_kernelized_with_the_same_arguments():
    transformers = pytest.importorskip("transformers")
    from safetensors.torch import load_file

    config = transformers.AutoConfig.from_pretrained(SAMPLE)
    del config.quantization_config
    model = kc.kernelize(transformers.LlamaForSequenceClassification(config).eval(), quantize="int4")
    model.load_state_dict(load_file(SAMPLE / "model.safetensors"))
    assert_gives_the_samples_logits(model)
