import contextvars
from types import SimpleNamespace

import pytest
import torch

import kernel_core as kc

DECODER = dict(
    vocab_size=100, hidden_size=32, intermediate_size=64, num_hidden_layers=2, num_attention_heads=4,
    num_key_value_heads=2, head_dim=8, pad_token_id=0, bos_token_id=1, eos_token_id=2,
)  # fmt: skip
ENCODER = dict(hidden_size=32, intermediate_size=64, num_hidden_layers=2, num_attention_heads=4)
PARTIAL = {"rope_type": "default", "rope_theta": 10000.0, "partial_rotary_factor": 0.5}
FAMILIES = {
    "llama": ("LlamaForCausalLM", DECODER),
    "mistral": ("MistralForCausalLM", DECODER | dict(sliding_window=4)),
    "qwen2": ("Qwen2ForCausalLM", DECODER | dict(use_sliding_window=True, sliding_window=5, max_window_layers=1)),
    "qwen3": ("Qwen3ForCausalLM", DECODER | dict(head_dim=16)),
    "gemma": ("GemmaForCausalLM", DECODER),
    "gemma2": (
        "Gemma2ForCausalLM",
        DECODER | dict(sliding_window=4, attn_logit_softcapping=1.0, query_pre_attn_scalar=8),
    ),
    "phi3": ("Phi3ForCausalLM", DECODER | dict(rope_parameters=PARTIAL)),
    "gpt2": (
        "GPT2LMHeadModel",
        dict(vocab_size=100, n_embd=32, n_layer=2, n_head=4, pad_token_id=0, bos_token_id=1, eos_token_id=2),
    ),
    "bert": ("BertForMaskedLM", ENCODER | dict(vocab_size=100)),
    "t5": (
        "T5ForConditionalGeneration",
        dict(
            vocab_size=100,
            d_model=32,
            d_kv=8,
            d_ff=64,
            num_layers=2,
            num_heads=4,
            feed_forward_proj="gated-gelu",
            decoder_start_token_id=0,
        ),
    ),
    "vit": ("ViTForImageClassification", ENCODER | dict(image_size=16, patch_size=4)),
}


@pytest.fixture(autouse=True)
def _small_models_on_one_thread():
    threads = torch.get_num_threads()
    torch.set_num_threads(1)
    with torch.no_grad():
        yield
    torch.set_num_threads(threads)


@pytest.fixture
def build():
    """A small model of a family, or of a decoder class by name, with weights in which no mistake can hide."""
    transformers = pytest.importorskip("transformers")

    def make(family="llama", **changes):
        name, settings = FAMILIES.get(family, (family, DECODER))
        kind = getattr(transformers, name)
        torch.manual_seed(0)
        model = kind(kind.config_class(**{**settings, **changes})).eval()
        for parameter in model.parameters():
            parameter.data.normal_(*((0.7, 0.3) if parameter.ndim == 1 else (0, 0.2)))
        return model

    return make


@pytest.fixture
def batch():
    """Three prompts, two of them padded on the left."""
    ids = torch.randint(3, 100, (3, 8), generator=torch.Generator().manual_seed(1))
    mask = torch.tensor([[1] * 8, [0] * 3 + [1] * 5, [0] * 6 + [1] * 2])
    return dict(input_ids=ids * mask, attention_mask=mask)


@pytest.fixture
def ids(batch):
    return batch["input_ids"][:1]


@pytest.fixture
def traced():
    """Calls a function; gives its result, and how often each op ran."""

    def run(fn, *args, **kwargs):
        with kc.trace() as trace:
            result = fn(*args, **kwargs)
        calls = {}
        for record in trace.records:
            calls[record.op] = calls.get(record.op, 0) + record.calls
        return result, calls

    return run


@pytest.fixture
def blocks(add_backend):
    """A backend that takes every block op, so that a trace shows the blocks whatever else is installed."""

    def kernel(op):
        reference = kc.get_kernel(op, "cpu_ref")

        def run(**arguments):
            state.calls.append(op)
            return contextvars.Context().run(reference, **arguments)

        return kc.Kernel(op, run)

    state = SimpleNamespace(calls=[])
    add_backend("blocks", kernel("attention_block"), kernel("mlp_block"), priority=20)
    return state


@pytest.fixture
def packing(add_backend):
    """A backend, above all others, whose linear kernels keep a copy of their own. It counts its packs and its calls."""

    def pack(weight):
        state.packs += 1
        floats = weight.dequantize() if isinstance(weight, kc.QuantizedWeight) else weight
        assert floats.is_contiguous()
        return floats.T.clone()

    def run(x, weight, bias=None):
        state.calls += 1
        return x @ weight.to(x.dtype) + (0 if bias is None else bias.to(x.dtype))

    state = SimpleNamespace(packs=0, calls=0)
    functions = {"linear": run, "quantized_linear": lambda x, weight, bias, quantize_input: run(x, weight, bias)}
    kernels = [kc.Kernel(op, fn, name="packed", prepare={"weight": pack}) for op, fn in functions.items()]
    add_backend("acme", *kernels, priority=1000)
    return state
