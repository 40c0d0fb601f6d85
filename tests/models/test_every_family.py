"""Every family of Transformers that builds from a tiny config is quantized, run, saved, loaded and run again.

A sample runs by default, and all of them with KC_ALL_CASES=1. A family is skipped if its float model fails.
"""

import copy
import inspect
import os

import pytest
import torch
from torch.testing import assert_close

import kernel_core as kc

transformers = pytest.importorskip("transformers")
Config = pytest.importorskip("kernel_core.hf_quantizer").Config
built = pytest.importorskip("tests.models.tiny").built
auto = transformers.models.auto.modeling_auto
pytestmark = pytest.mark.filterwarnings("ignore::UserWarning", "ignore::FutureWarning", "ignore::DeprecationWarning")

TASKS = ("CausalLM", "MaskedLM", "TextEncoding", "SequenceClassification", "ImageClassification", "Seq2SeqLM",
         "SpeechSeq2Seq")  # fmt: skip
ALL = [
    (family, task) for task in TASKS for family in getattr(auto, f"AutoModelFor{task}")._model_mapping._model_mapping
]
SAMPLE = [
    ("sarvam_moe", "CausalLM"),  # its keys are converted on saving
    ("rwkv", "CausalLM"),  # it rescales its weights in `forward`
    ("falcon_mamba", "CausalLM"),  # it multiplies by a layer's weight itself
    ("mixtral", "CausalLM"),
    ("gpt_neox", "CausalLM"),
    ("deberta-v2", "MaskedLM"),
    ("vit", "ImageClassification"),
    ("bart", "Seq2SeqLM"),
    ("whisper", "SpeechSeq2Seq"),
]


def inputs_for(model):
    generator, config = torch.Generator().manual_seed(0), model.config
    ids = torch.cat((torch.randint(5, 100, (2, 7), generator=generator), torch.full((2, 1), 2)), 1)
    size = getattr(config, "image_size", None) or 32
    shapes = {
        "pixel_values": (2, 3, *([size] * 2 if isinstance(size, int) else size)),
        "input_features": (2, getattr(config, "num_mel_bins", 80), 64),
        "input_values": (2, 2000),
    }
    name = model.main_input_name
    inputs = {name: torch.randn(shapes[name], generator=generator) if name in shapes else ids}
    if config.is_encoder_decoder and "decoder_input_ids" in inspect.signature(model.forward).parameters:
        inputs["decoder_input_ids"] = ids
    return inputs


def outputs(model):
    torch.manual_seed(0)  # some draw even in evaluation
    return model(**inputs_for(model))[0]


def tiny(family, kind, folder):
    """The float model as `from_pretrained` gives it, and its outputs."""
    errors = []
    for model in built(family, kind):
        try:
            if isinstance(model, Exception):
                raise model
            model.save_pretrained(folder)
            expected = outputs(model)
            assert expected.isfinite().all(), "not finite"
            assert_close(outputs(kind.from_pretrained(folder)), expected)
            return kind.from_pretrained(folder), expected
        except Exception as error:
            errors.append(f"{type(error).__name__}: {error!s:.100}")
    return pytest.skip(f"no tiny float model: {errors[0]}")


@pytest.mark.parametrize(("family", "task"), ALL if os.environ.get("KC_ALL_CASES") else SAMPLE)
def test_a_family_quantizes_saves_and_loads_to_the_same_outputs(family, task, tmp_path):
    kind = getattr(auto, f"AutoModelFor{task}")
    model, floats = tiny(family, kind, tmp_path / "float")
    twin = copy.deepcopy(model)
    kc.kernelize(model, quantize="int4")
    for key, parameter in model.named_parameters():
        twin.get_parameter(key).copy_(parameter)
    if not any(key.endswith("weight_codes") for key in model.state_dict()):
        assert sum(isinstance(each, torch.nn.Linear) for each in model.modules()) <= 2
        pytest.skip("no linear layer outside its head")
    model.save_pretrained(tmp_path / "before a call")
    with kc.use(only="cpu_ref"):  # which rounds no input
        assert_close(outputs(model), outputs(twin), rtol=0, atol=2e-3 * float(floats.abs().max()))
    expected = outputs(model)
    assert torch.equal(outputs(kind.from_pretrained(tmp_path / "before a call")), expected)
    model.save_pretrained(tmp_path / "after a call")
    assert torch.equal(outputs(kind.from_pretrained(tmp_path / "after a call")), expected)
    assert torch.equal(outputs(kind.from_pretrained(tmp_path / "float", quantization_config=Config(bits=4))), expected)
