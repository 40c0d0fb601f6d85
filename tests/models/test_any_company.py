"""On `cpu_simd`, a quantized model gives a sequence the same bits in any batch, from any cache, on any threads."""

from itertools import pairwise

import pytest
import torch
from torch.nn.utils.rnn import pad_sequence

import kernel_core as kc

transformers = pytest.importorskip("transformers")
pytest.importorskip("kernel_core_cpu_simd")
# The name that replaces it is missing from the oldest Transformers.
pytestmark = pytest.mark.filterwarnings("ignore:`past_key_values` is deprecated")

# The inner width is more than the products sum at once, and the longest prompt more than a block of keys.
WIDE = dict(hidden_size=96, intermediate_size=1056)
DECODERS = {
    "llama": WIDE | dict(head_dim=24),
    "qwen3": WIDE,
    "gemma": WIDE,
    "gemma2": WIDE | dict(sliding_window=20),
    "mistral": WIDE | dict(sliding_window=20),
    "gpt2": dict(n_embd=96, n_inner=1056),
}
FORMS = [("int8", torch.float32), ("int4", torch.bfloat16), ("int4", torch.float32), ("int8", torch.bfloat16)]
STEPS = 3


@pytest.fixture(autouse=True)
def _rounding_kernels():
    chosen = kc.explain("quantized_linear", torch.ones(32), kc.quantize(torch.ones(16, 32))).chosen
    if chosen.backend != "cpu_simd" or chosen.name == "portable":
        pytest.skip(f"{chosen.id} makes no such promise")


def prompts(*lengths):
    generator = torch.Generator().manual_seed(1)
    return [torch.randint(3, 100, (length,), generator=generator) for length in lengths]


def padded(sequences, side):
    mask = pad_sequence([torch.ones_like(each) for each in sequences], batch_first=True, padding_side=side)
    return pad_sequence(sequences, batch_first=True, padding_side=side), mask


def logits_in_pieces(model, sequences, cuts):
    """Each sequence's logits, from a left-padded batch that is fed in pieces which start `cuts` before its end."""
    ids, mask = padded(sequences, "left")
    positions, total = (mask.cumsum(1) - 1).clamp(min=0), ids.shape[1]
    edges, cache, pieces = [0, *(total - cut for cut in cuts), total], None, []
    for first, end in pairwise(edges):
        given = dict(attention_mask=mask[:, :end], position_ids=positions[:, first:end], past_key_values=cache)
        out = model(ids[:, first:end], **given, use_cache=True)
        cache = out.past_key_values
        pieces.append(out.logits)
    return [row[total - len(each) :] for row, each in zip(torch.cat(pieces, 1), sequences, strict=True)]


def assert_equal(actual, expected, case):
    assert [(a != b).sum().item() for a, b in zip(actual, expected, strict=True)] == [0] * len(expected), case


def assert_same_in_any_company(model, sequences):
    torch.set_num_threads(1)
    alone = [model(each[None], use_cache=False).logits[0] for each in sequences]
    steps = range(STEPS, 0, -1)
    for threads in (1, 2):
        torch.set_num_threads(threads)
        assert_equal(logits_in_pieces(model, sequences, []), alone, f"a batch on {threads}")
        assert_equal(logits_in_pieces(model, sequences, steps), alone, f"a batch decoding on {threads}")
        reused = logits_in_pieces(model, sequences[:1], [len(sequences[0]) // 2, *steps])
        assert_equal(reused, alone[:1], f"a reused cache on {threads}")


@pytest.mark.parametrize(
    ("family", "quantize", "dtype"),
    [
        pytest.param(family, *form, marks=[] if index == number % 2 else [pytest.mark.slow])
        for number, family in enumerate(DECODERS)
        for index, form in enumerate(FORMS)
    ],
    ids=str,
)
def test_a_decoder(build, family, quantize, dtype):
    model = kc.kernelize(build(family, **DECODERS[family]).to(dtype), quantize=quantize)
    assert_same_in_any_company(model, prompts(70, 5, 33, 91))


@pytest.mark.parametrize(("quantize", "dtype"), FORMS[:2])
def test_a_static_cache(build, batch, quantize, dtype):
    model = kc.kernelize(build(**WIDE).to(dtype), quantize=quantize)
    options = dict(batch, max_new_tokens=STEPS, min_new_tokens=STEPS, return_dict_in_generate=True, output_logits=True)
    static = model.generate(**options, cache_implementation="static")
    assert_equal(static.logits, model.generate(**options).logits, "a static cache")


def test_a_decoder_with_adapters(build):
    peft = pytest.importorskip("peft")
    config = peft.LoraConfig(target_modules=["q_proj", "v_proj", "down_proj"], init_lora_weights=False)
    model = kc.kernelize(peft.get_peft_model(build("llama", **WIDE), config).eval(), quantize="int8")
    assert_same_in_any_company(model, prompts(70, 5, 33, 91))


def test_a_decoder_with_layers_that_stay_float(build):
    skip = ["layers.0.self_attn.k_proj", "layers.1.mlp.up_proj"]
    model = kc.kernelize(build("llama", **WIDE), quantize="int8", skip=skip)
    assert_same_in_any_company(model, prompts(70, 5, 33, 91))


@pytest.mark.parametrize(("lengths", "disabled"), [((8, 5), []), ((70, 5, 33, 91), ["cpu_simd/torch"])])
def test_a_decoder_whose_head_stays_float(build, lengths, disabled):
    """Many rows of so wide a weight would go to torch."""
    model = build("gpt2", n_embd=160, vocab_size=200, n_layer=1)
    model.transformer.ln_f.weight[3] = 50
    kc.kernelize(model, quantize="int8")
    assert "lm_head" in [entry.name for entry in kc.report(model).left]
    with kc.use(disable=disabled):
        assert_same_in_any_company(model, prompts(*lengths))


@pytest.mark.parametrize(("quantize", "dtype"), FORMS[:2], ids=str)
def test_an_encoder_in_a_right_padded_batch(build, quantize, dtype):
    model, sequences = kc.kernelize(build("bert", **WIDE).to(dtype), quantize=quantize), prompts(70, 1, 5, 33, 91)
    alone = [model(each[None]).logits[0] for each in sequences]
    for threads in (1, 2):
        torch.set_num_threads(threads)
        together = model(*padded(sequences, "right")).logits
        assert_equal([row[: len(each)] for row, each in zip(together, sequences, strict=True)], alone, threads)


QUESTIONS = [
    "Why is the sky blue?",
    "Write a short poem about a lighthouse keeper who has lost his lamp.",
    "Hi",
    "Explain, step by step, how to make bread at home, and say what can go wrong.",
    "Name three rivers.",
    "What is the difference between a list and a tuple in Python?",
    "Tell me a story.",
    "Suggest a name for a small shop that sells old maps and tea.",
]


@pytest.mark.slow
def test_smollm2_gives_the_same_logits_and_greedy_texts():
    name = "HuggingFaceTB/SmolLM2-135M-Instruct"
    try:
        tokenizer = transformers.AutoTokenizer.from_pretrained(name)
        model = transformers.AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32)
    except OSError as error:
        pytest.skip(f"cannot fetch {name}: {error!s:.200}")
    kc.kernelize(model, quantize="int8")
    chats = [[dict(role="user", content=question)] for question in QUESTIONS]
    texts = tokenizer.apply_chat_template(chats, add_generation_prompt=True, tokenize=False)
    sequences = [torch.tensor(ids) for ids in tokenizer(texts).input_ids]
    assert_same_in_any_company(model, sequences)

    def generated(these):
        ids, mask = padded(these, "left")
        options = dict(do_sample=False, min_new_tokens=24, max_new_tokens=24, return_dict_in_generate=True)
        out = model.generate(ids, attention_mask=mask, output_logits=True, **options)
        return tokenizer.batch_decode(out.sequences[:, ids.shape[1] :]), torch.stack(out.logits, 1)

    torch.set_num_threads(1)
    alone = [generated([each]) for each in sequences]
    torch.set_num_threads(2)
    texts, logits = generated(sequences)
    assert texts == [text for (text,), _ in alone]
    assert_equal(logits, [each[0] for _, each in alone], "generate")
