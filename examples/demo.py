"""A tour of kernel-core: what is installed, why a kernel is chosen, and a real model running on it."""

import argparse
import statistics
import sys
import time
from dataclasses import dataclass

import llama
import torch
from tokenizers import Tokenizer

import kernel_core as kc

FAST, REFERENCE = "cpu_simd", "cpu_ref"
ROUNDS = 3


@dataclass(frozen=True)
class Run:
    tokens: list[int]
    prompt_seconds: float
    decode_seconds: float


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


def load_model() -> tuple[llama.Llama, Tokenizer | None]:
    heading(f"Generating with {llama.MODEL}, float32, {torch.get_num_threads()} threads")
    try:
        folder = llama.download()
    except OSError as error:
        print(f"No trained weights: {error}.\nRunning the same shapes on random weights; the output is token ids.")
        torch.manual_seed(0)
        return llama.Llama(llama.Config()), None
    return llama.load(folder)


def timed(model: llama.Llama, prompt: list[int], count: int) -> Run:
    tokens, times = [], [time.perf_counter()]
    for token in llama.generate(model, prompt, count):
        tokens.append(token)
        times.append(time.perf_counter())
    first = times[1] if tokens else time.perf_counter()
    return Run(tokens, first - times[0], times[-1] - first)


def show_speed(name: str, runs: list[Run], prompt: list[int]) -> None:
    line = f"{name:9} prompt {len(prompt) / statistics.median(run.prompt_seconds for run in runs):6.1f} tokens/s"
    if decoded := len(runs[0].tokens[1:]):
        line += f"   decode {decoded / statistics.median(run.decode_seconds for run in runs):5.1f} tokens/s"
    print(line)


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
    with kc.use(only=[FAST, REFERENCE]), kc.trace() as trace:
        answer = list(llama.generate(model, prompt, args.tokens))
    print(f"> {args.question}\n{decode(answer)}" if tokenizer else answer)
    heading("What ran")
    print(trace)
    if not any(record.backend == FAST for record in trace.records):
        sys.exit(f"FAILED: {FAST} ran no kernel.")

    heading(f"Speed: medians of {ROUNDS} runs, taken in turns")
    runs: dict[str, list[Run]] = {FAST: [], REFERENCE: []}
    for _ in range(ROUNDS):
        for name in runs:
            with kc.use(only=sorted({name, REFERENCE})):
                runs[name].append(timed(model, prompt, args.tokens))
    for name in runs:
        show_speed(name, runs[name], prompt)

    expected = runs[REFERENCE][0].tokens
    for tokens in [answer, *(run.tokens for run in runs[FAST])]:
        if tokens != expected:
            sys.exit(f"FAILED: {FAST} generated\n  {decode(tokens)}\nbut {REFERENCE} generated\n  {decode(expected)}")
    print(f"\n{FAST} and {REFERENCE} generated the same {len(expected)} tokens.")
    return 0


if __name__ == "__main__":
    sys.exit(main())
