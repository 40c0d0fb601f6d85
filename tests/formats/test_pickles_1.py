"""Kernelized models that the first release pickled. Every later release must open them: never write these again."""

import hashlib
import json
import sys
from pathlib import Path
from types import ModuleType

import pytest
import torch
from torch.testing import assert_close

import kernel_core as kc

SAMPLES = Path(__file__).parent / "pickles-1"
EXPECTED = json.loads((SAMPLES / "expected.json").read_text())
IDS = torch.tensor(EXPECTED["input_ids"])
OPS = {
    "plain": {"rms_norm", "layer_norm", "linear"},
    "plain-int8": {"rms_norm", "layer_norm", "quantized_linear"},
    "llama": {"rms_norm", "linear", "attention"},
    "llama-int4": {"rms_norm", "quantized_linear", "attention"},
    "llama-registry": {"rms_norm", "linear", "attention"},
    "gpt2-int8": {"layer_norm", "quantized_linear", "attention"},
}


def rms_norm(x, weight, eps):
    return torch.nn.functional.rms_norm(x, x.shape[-1:], weight, eps)


@pytest.fixture
def load(monkeypatch):
    """The registries name their kernel as `sample_kernels.rms_norm`."""
    pytest.importorskip("transformers")
    monkeypatch.setitem(sys.modules, "sample_kernels", module := ModuleType("sample_kernels"))
    module.rms_norm = rms_norm
    monkeypatch.setattr(rms_norm, "__module__", "sample_kernels")

    def load(name):
        if name.startswith("llama"):
            pytest.importorskip("kernels", reason="the sample holds an object of Transformers that 5.17 lacks")
        return torch.load(SAMPLES / f"{name}.pt", weights_only=False)

    with torch.no_grad():
        yield load


def last_logits(model):
    with kc.use(only="cpu_ref"):  # which rounds no input
        out = model(IDS)
    return getattr(out, "logits", out)[0, -1]


def test_the_samples_are_the_released_bytes():
    digest = hashlib.sha256(b"".join(each.read_bytes() for each in sorted(SAMPLES.iterdir())))
    assert digest.hexdigest() == "4d693e643232541fa0ac0fb30db8acffada397b87982d3151c82a8f7e37f5d65"


@pytest.mark.parametrize("name", OPS)
def test_it_opens_kernelized_and_gives_its_outputs(name, load):
    model = load(name)
    with kc.trace() as trace:
        assert_close(last_logits(model), torch.tensor(EXPECTED[name]), rtol=2e-4, atol=2e-4)
    assert {record.op for record in trace.records} >= OPS[name]


def test_registries_ties_and_skipped_layers_are_kept(load, ran):
    assert "scope/mine" in ran(load("llama-registry").generate, IDS, max_new_tokens=2)
    assert "scope/mine" in ran(load("plain-int8").scoped, IDS)
    model = kc.kernelize(load("llama-int4"), quantize="int4")
    assert model.lm_head.weight is model.model.embed_tokens.weight
    assert type(model.model.layers[0].mlp.down_proj.weight) is torch.nn.Parameter


@pytest.mark.parametrize("name", ["llama-int4", "gpt2-int8"])
def test_a_quantized_one_saves_as_a_checkpoint(name, load, tmp_path):
    model = load(name)
    model.save_pretrained(tmp_path)
    loaded = type(model).from_pretrained(tmp_path)
    assert_close(loaded.state_dict(), model.state_dict(), rtol=0, atol=0)
    # Until it is kernelized again, the pickle's blocks run as written, which can differ from a replay in the last bit.
    assert torch.equal(last_logits(loaded), last_logits(kc.kernelize(model)))
