"""Tiny configs for any family of Transformers."""

import copy
import re
from itertools import product

import torch
import transformers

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


def built(family, kind, more=None):
    """Models of each config that is worth a try, or the error that one gave. `more` are sizes that hold first."""
    for sizes, unset in product((SIZES, SECOND_TRY | SIZES, {"head_dim": 8} | SIZES), ("pad_token_id", ".*")):
        try:
            default = transformers.AutoConfig.for_model(family)
            config = type(default).from_dict(shrunk(default.to_dict(), (more or {}) | sizes, unset))
            with torch.device("meta"):
                assert kind.from_config(copy.deepcopy(config)).num_parameters() < 60e6, "too large"
            torch.manual_seed(0)
            yield kind.from_config(config).eval()
        except Exception as error:
            yield error
