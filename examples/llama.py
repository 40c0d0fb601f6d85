"""A Llama decoder in plain torch, written on `kc.ops`: whichever backends are installed run it."""

import json
from collections.abc import Iterator
from dataclasses import dataclass, fields
from pathlib import Path

import torch
from huggingface_hub import get_hf_file_metadata, hf_hub_url, snapshot_download
from safetensors.torch import load_file
from tokenizers import Tokenizer
from torch import Tensor, nn

import kernel_core as kc

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
FILES = ["config.json", "model.safetensors", "tokenizer.json"]


@dataclass(frozen=True)
class Config:
    """Named as in a checkpoint's config.json. The defaults are SmolLM2-135M's."""

    vocab_size: int = 49152
    hidden_size: int = 576
    intermediate_size: int = 1536
    num_hidden_layers: int = 30
    num_attention_heads: int = 9
    num_key_value_heads: int = 3
    rms_norm_eps: float = 1e-5
    rope_theta: float = 100_000.0
    eos_token_id: int = 2

    @property
    def head_dim(self) -> int:
        return self.hidden_size // self.num_attention_heads


class Layer(nn.Module):
    def __init__(self, config: Config) -> None:
        super().__init__()
        self.config = config
        width, inner = config.hidden_size, config.intermediate_size
        self.attention_norm = nn.Parameter(torch.ones(width))
        self.qkv = _matrix(width + 2 * config.num_key_value_heads * config.head_dim, width)
        self.out = _matrix(width, width)
        self.mlp_norm = nn.Parameter(torch.ones(width))
        self.gate_up = _matrix(2 * inner, width)
        self.down = _matrix(width, inner)

    def forward(
        self, x: Tensor, residual: Tensor, cos: Tensor, sin: Tensor, cache: Tensor, start: int
    ) -> tuple[Tensor, Tensor]:
        """The hidden state is `x + residual`; the next norm does the addition."""
        config, stop = self.config, start + x.shape[1]
        heads = [config.num_attention_heads, config.num_key_value_heads, config.num_key_value_heads]

        x, residual = kc.ops.add_rms_norm(x, residual, self.attention_norm, config.rms_norm_eps)
        q, k, v = kc.ops.linear(x, self.qkv).unflatten(-1, (-1, config.head_dim)).transpose(1, 2).split(heads, 1)
        cache[0, :, :, start:stop] = kc.ops.rope(k, cos, sin)
        cache[1, :, :, start:stop] = v
        x = kc.ops.attention(kc.ops.rope(q, cos, sin), cache[0, :, :, :stop], cache[1, :, :, :stop], causal=True)
        x = kc.ops.linear(x.transpose(1, 2).flatten(2), self.out)

        x, residual = kc.ops.add_rms_norm(x, residual, self.mlp_norm, config.rms_norm_eps)
        gate, up = kc.ops.linear(x, self.gate_up).chunk(2, -1)
        return kc.ops.linear(kc.ops.gated_activation(gate, up), self.down), residual


class Llama(nn.Module):
    """A decoder whose output head is its embedding. It starts with random weights; `load` gives a trained one."""

    def __init__(self, config: Config) -> None:
        super().__init__()
        self.config = config
        self.embedding = _matrix(config.vocab_size, config.hidden_size)
        self.layers = nn.ModuleList(Layer(config) for _ in range(config.num_hidden_layers))
        self.norm = nn.Parameter(torch.ones(config.hidden_size))

    def new_cache(self, batch: int, length: int) -> list[Tensor]:
        """Room for each layer's keys and values: [2, batch, key heads, length, head dim]."""
        shape = (2, batch, self.config.num_key_value_heads, length, self.config.head_dim)
        return [self.embedding.new_empty(shape) for _ in self.layers]

    def forward(self, tokens: Tensor, cache: list[Tensor], start: int = 0) -> Tensor:
        """Logits for the token after `tokens` ([batch, length]), which follow `start` tokens in the cache."""
        config, stop = self.config, start + tokens.shape[1]
        if stop > cache[0].shape[3]:
            raise ValueError(f"{stop} tokens do not fit a cache of {cache[0].shape[3]}: ask new_cache for more")
        exponents = torch.arange(0, config.head_dim, 2, device=tokens.device) / config.head_dim
        angles = torch.arange(start, stop, device=tokens.device)[:, None] / config.rope_theta**exponents
        cos, sin = angles.cos(), angles.sin()

        x = nn.functional.embedding(tokens, self.embedding)
        residual = torch.zeros_like(x)
        for layer, layer_cache in zip(self.layers, cache, strict=True):
            x, residual = layer(x, residual, cos, sin, layer_cache, start)
        x, _ = kc.ops.add_rms_norm(x[:, -1], residual[:, -1], self.norm, config.rms_norm_eps)
        logits: Tensor = kc.ops.linear(x, self.embedding)
        return logits


@torch.inference_mode()
def generate(model: Llama, prompt: list[int], max_new_tokens: int) -> Iterator[int]:
    """Yield the likeliest next token, until the model ends its answer."""
    if not prompt:
        raise ValueError("the prompt is empty: give at least one token")
    cache = model.new_cache(1, len(prompt) + max_new_tokens)
    start, fresh = 0, prompt
    for _ in range(max_new_tokens):
        token = int(model(torch.tensor([fresh], device=model.embedding.device), cache, start).argmax())
        if token == model.config.eos_token_id:
            return
        yield token
        start, fresh = start + len(fresh), [token]


def download() -> Path:
    """The model's folder in the local hub cache, fetched (270 MB) if need be. Raises OSError if it cannot be had."""
    try:
        folder = Path(snapshot_download(MODEL, allow_patterns=FILES, local_files_only=True))
        if all((folder / name).exists() for name in FILES):
            return folder
    except OSError:
        pass  # not cached yet
    try:
        get_hf_file_metadata(hf_hub_url(MODEL, FILES[0]), timeout=10)  # fails at once, where a download would retry
        return Path(snapshot_download(MODEL, allow_patterns=FILES))
    except Exception as error:  # the hub client passes on its HTTP library's errors, which share no base with its own
        raise OSError(f"cannot fetch {MODEL} from the model hub ({type(error).__name__})") from error


def load(folder: Path, dtype: torch.dtype = torch.float32) -> tuple[Llama, Tokenizer]:
    saved = json.loads((folder / "config.json").read_text())
    if not saved.get("tie_word_embeddings") or saved.get("rope_scaling"):
        raise ValueError(f"{folder} holds a model with its own output head or scaled RoPE, which this example lacks")
    config = Config(**{field.name: saved[field.name] for field in fields(Config)})
    weights = load_file(folder / "model.safetensors")
    state = {"embedding": weights["model.embed_tokens.weight"], "norm": weights["model.norm.weight"]}
    merged = {
        "attention_norm": ["input_layernorm"],
        "qkv": ["self_attn.q_proj", "self_attn.k_proj", "self_attn.v_proj"],
        "out": ["self_attn.o_proj"],
        "mlp_norm": ["post_attention_layernorm"],
        "gate_up": ["mlp.gate_proj", "mlp.up_proj"],
        "down": ["mlp.down_proj"],
    }
    for i in range(config.num_hidden_layers):
        for name, parts in merged.items():
            state[f"layers.{i}.{name}"] = torch.cat([weights[f"model.layers.{i}.{part}.weight"] for part in parts])
    with torch.device("meta"):
        model = Llama(config)
    model.load_state_dict(state, assign=True)
    return model.to(dtype), Tokenizer.from_file(str(folder / "tokenizer.json"))


def chat_prompt(tokenizer: Tokenizer, question: str) -> list[int]:
    text = f"<|im_start|>user\n{question}<|im_end|>\n<|im_start|>assistant\n"
    return list(tokenizer.encode(text).ids)


def _matrix(rows: int, columns: int) -> nn.Parameter:
    return nn.Parameter(torch.empty(rows, columns).uniform_(-(columns**-0.5), columns**-0.5))
