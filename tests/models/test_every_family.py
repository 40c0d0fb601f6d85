"""Every family of Transformers that builds from a tiny config is quantized, run, saved, loaded and run again.

A sample runs by default, and all of them with KC_ALL_CASES=1. A family is skipped if its float model fails.
"""

import copy
import inspect
import os
import re
from itertools import product

import pytest
import torch
from torch.testing import assert_close

import kernel_core as kc

transformers = pytest.importorskip("transformers")
Config = pytest.importorskip("kernel_core.hf_quantizer").Config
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

# By a pattern of the setting's name; the first that matches holds.
SIZES = {
    r"(.*_)?vocab_size(_per_layer_input)?": 128,
    r"(pad|bos|decoder_start)_token_id": 1,
    r"eos_token_id": 2,
    r"(.*_)?token_(id|index)": 3,
    r"(num|n)_(hidden_|decoder_|encoder_)?(layers?|blocks)|(en|de)coder_layers|depth": 2,
    r"(num|n)_(local_|routed_)?experts|moe_num_experts": 4,
    r"num_experts_per_tok(en)?|moe_(top_?k|k)|top_k_experts": 2,
    r"n_group|topk_group|first_k_dense_replace|num_dense_layers": 1,
    r"num_kv_shared_layers|num_nextn_predict_layers": 0,
    r"(num|n)_(attention_|key_value_|kv_)?heads?|(en|de)coder_attention_heads": 4,
    r"qk_(rope|nope)_head_dim|rotary_dim": 8,
    r"(v_|qk_|global_|swa_)?head_dim|d_kv|d_head|kv_channels": 16,
    r"(q|kv)_lora_rank": 32,
    r".*(intermediate|ffn|ff)(_hidden|_inner)?_(size|dim)(_mlp)?|d_ff|dff|[dn]_inner|hidden_dim": 96,
    r"(attention_)?hidden_size|d_model|n_embd|(emb|embed|word_embed_proj)_dim|embedding_(size|dim)|dim|lru_width"
    r"|pooler_hidden_size": 64,
    r"image_size": 32,
    r"max_source_positions": 32,
}
SECOND_TRY = {  # for sizes that follow from others, where the default sets them
    r"mamba_n_heads|mamba_num_heads|num_heads|n_mamba_heads": 8,
    r"mamba_(d_head|head_dim|headdim)": 16,
    r"mamba_d_ssm": 128,
    r"(mamba_)?n_groups": 1,
    r"(mamba_)?chunk_size|mamba_d_state|(ssm_)?state_size": 16,
    r"(num|n)_(hidden_)?layers?": 8,
}


def shrunk(settings, sizes, unset):
    """`unset` is the pattern of the settings that get a size even if they have none."""
    layers = next((value for name, value in settings.items() if re.fullmatch("num_(hidden_)?layers", str(name))), None)
    result = {}
    for name, value in settings.items():
        size = next((each for pattern, each in sizes.items() if re.fullmatch(pattern, str(name))), None)
        if name in ("per_layer_config", "out_features", "out_indices"):  # they name layers that are gone
            continue
        if isinstance(value, dict):
            result[name] = shrunk(value, sizes, unset)
        elif size is not None and (type(value) is int or (value is None and re.fullmatch(unset, name))):
            result[name] = size
        elif isinstance(value, list) and len(value) == layers:  # one of each kind, where there is room
            count = next(each for pattern, each in sizes.items() if re.fullmatch(pattern, "num_layers"))
            result[name] = [*value[: count - 1], next((each for each in value if each != value[0]), value[0])]
        else:
            result[name] = value
    return result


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
    for sizes, unset in product((SIZES, SECOND_TRY | SIZES, {"head_dim": 8} | SIZES), ("pad_token_id", ".*")):
        try:
            default = transformers.AutoConfig.for_model(family)
            config = type(default).from_dict(shrunk(default.to_dict(), sizes, unset))
            with torch.device("meta"):
                assert kind.from_config(copy.deepcopy(config)).num_parameters() < 60e6, "too large"
            torch.manual_seed(0)
            model = kind.from_config(config).eval()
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
