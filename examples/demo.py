"""A tour of kernel-core: what is installed, why a kernel is chosen, and a real model before and after `kernelize`."""

import argparse
import copy
import sys
import time
from collections.abc import Callable
from typing import Any

import llama
import torch
from tokenizers import Tokenizer
from transformers import LlamaConfig, LlamaForCausalLM

import kernel_core as kc

FAST, REFERENCE = "cpu_simd", "cpu_ref"


def heading(text: str) -> None:
    print(f"\n== {text} ==", flush=True)


def show_backends() -> None:
    heading("Backends")
    for backend in kc.backends():
        state = ", ".join(backend.ops) if backend.available else f"unavailable: {backend.reason}"
        print(f"{backend.name} {backend.version} (device: {backend.device_type}): {state}")


def show_choices() -> None:
    heading("A choice: the widest instruction set that this CPU has")
    print(kc.explain("rms_norm", torch.randn(512, 4096), torch.ones(4096)))
    heading("A fallback: no native kernel accepts these inputs")
    a, b = torch.randn(4, 576), torch.ones(576, 1536, dtype=torch.int8)
    print(kc.explain("quantized_matmul", a, b, b_scale=torch.ones(576, 1)))


def load_model() -> tuple[Any, Tokenizer | None]:
    heading(f"{llama.MODEL}, {torch.get_num_threads()} threads")
    try:
        folder = llama.download()
    except OSError as error:
        print(f"No trained weights: {error}.\nRunning the same shapes on random weights; the output is token ids.")
        torch.manual_seed(0)
        return LlamaForCausalLM(LlamaConfig(**vars(llama.Config()), tie_word_embeddings=True)).train(False), None
    model = LlamaForCausalLM.from_pretrained(folder, dtype=torch.float32)
    return model, Tokenizer.from_file(str(folder / "tokenizer.json"))


def answer(model: Any, prompt: list[int], count: int, decode: Callable[[list[int]], str]) -> tuple[list[int], str]:
    """Prints the answer; gives its tokens and a line of speeds."""
    ids, seconds = torch.tensor([prompt]), []
    options = dict(attention_mask=torch.ones_like(ids), do_sample=False, pad_token_id=0)
    for limit in (2, 1, count):  # a warm-up, the prompt alone, and the whole answer
        start = time.perf_counter()
        tokens = model.generate(ids, max_new_tokens=limit, **options)[0, len(prompt) :].tolist()
        seconds.append(time.perf_counter() - start)
    print(decode(tokens))
    line = f"{model.get_memory_footprint() / 1e6:4.0f} MB   prompt {len(prompt) / seconds[1]:6.1f} tokens/s"
    if len(tokens) > 1 and seconds[2] > seconds[1]:
        line += f"   decode {(len(tokens) - 1) / (seconds[2] - seconds[1]):5.1f} tokens/s"
    return tokens, line


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("question", nargs="?", default="Why is the sky blue?")
    parser.add_argument("--tokens", type=int, default=40, help="the most tokens to generate (default: %(default)s)")
    args = parser.parse_args()
    if args.tokens < 1:
        parser.error(f"--tokens is {args.tokens}; expected 1 or more")

    show_backends()
    if missing := {FAST, REFERENCE} - {backend.name for backend in kc.backends() if backend.available}:
        sys.exit(f"The demo needs {' and '.join(sorted(missing))}: run `pip install plugins/cpu_ref plugins/cpu_simd`.")
    show_choices()

    model, tokenizer = load_model()
    prompt = llama.chat_prompt(tokenizer, args.question) if tokenizer else list(range(100, 116))
    decode = tokenizer.decode if tokenizer else str
    print(f"> {args.question}")
    speeds = {}

    heading("Before: Transformers, float32")
    expected, speeds["Transformers"] = answer(model, prompt, args.tokens, decode)
    heading("After kc.kernelize(model)")
    tokens, speeds["kernelized"] = answer(kc.kernelize(model), prompt, args.tokens, decode)
    if tokens != expected:
        sys.exit(f"FAILED: the kernelized model generated\n  {decode(tokens)}\nin place of\n  {decode(expected)}")
    print(f"(the same {len(tokens)} tokens)")
    heading('After kc.kernelize(model, quantize="int4")')
    _, speeds["int4"] = answer(kc.kernelize(copy.deepcopy(model), quantize="int4"), prompt, args.tokens, decode)
    heading('After kc.kernelize(model, quantize="int8")')
    _, speeds["int8"] = answer(kc.kernelize(model, quantize="int8"), prompt, args.tokens, decode)

    heading("kc.report(model)")
    print(kc.report(model))
    heading("What runs for one token")
    with torch.no_grad(), kc.trace() as trace:
        model(torch.tensor([prompt[:1]]))
    print(trace)
    if not any(record.backend == FAST for record in trace.records):
        sys.exit(f"FAILED: {FAST} ran no kernel.")
    heading("Speed, from one run of each")
    for name in ("Transformers", "kernelized", "int8", "int4"):
        print(f"{name:13}{speeds[name]}")
    return 0


if __name__ == "__main__":
    sys.exit(main())
