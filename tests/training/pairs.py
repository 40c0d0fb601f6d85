"""A tiny kernelized model beside the stock one, and how their training is compared."""

import copy
import re
from contextlib import contextmanager
from typing import NamedTuple

import peft
import torch
import transformers

import kernel_core as kc

SIZES = dict(
    vocab_size=100, hidden_size=64, intermediate_size=96, num_hidden_layers=2, num_attention_heads=4,
    num_key_value_heads=2, head_dim=16, pad_token_id=0, bos_token_id=1, eos_token_id=2, use_cache=False,
)  # fmt: skip
# "full" trains every weight. The others train adapters, on float or on quantized weights.
# The flag is `fused_loss`.
SETUPS = [("full", True), ("lora", False), ("int8", False), ("int4", True)]


class Pair(NamedTuple):
    stock: torch.nn.Module
    ours: torch.nn.Module
    ops: set[str]  # those whose backward kernels must run
    allowed: float  # a gradient's error, relative to its norm


def pair(kind, *, fused_loss=False, family="Llama", **settings):
    """The stock model has the values that the codes stand for, so only the rounding of inputs tells the two apart."""
    torch.manual_seed(0)
    config = getattr(transformers, f"{family}Config")(**SIZES | settings)
    stock = transformers.AutoModelForCausalLM.from_config(config)
    for each in stock.parameters():
        each.data.normal_(*((0.7, 0.3) if each.ndim == 1 else (0, 0.1)))
    quantize = kind if kind.startswith("int") else None
    ours = kc.kernelize(copy.deepcopy(stock), quantize=quantize, fused_loss=fused_loss)
    for name, each in ours.named_parameters():
        stock.get_parameter(name).data.copy_(each)
    if kind != "full":
        stock, ours = _with_adapters(stock), _with_adapters(ours)
    ops = {"rms_norm", "rope", "attention", "gated_activation", "quantized_linear" if quantize else "linear"}
    return Pair(
        stock.train(), ours.train(), ops | {"linear_cross_entropy"} if fused_loss else ops, 0.05 if quantize else 1e-4
    )


def _with_adapters(model):
    torch.manual_seed(1)
    model = peft.get_peft_model(model, peft.LoraConfig(task_type="CAUSAL_LM", r=4, target_modules="all-linear"))
    for each in learning(model).values():  # PEFT's zeros would leave half of them without a gradient
        each.data.normal_(0, 0.1)
    return model


def learning(model):
    return {name: each for name, each in model.named_parameters() if each.requires_grad}


def batch():
    """Four sequences with padding on the right. Each half has as many labels as the other."""
    ids = torch.randint(3, 100, (4, 12), generator=torch.Generator().manual_seed(0))
    mask = torch.arange(12) < torch.tensor([[12], [5], [8], [9]])
    return dict(input_ids=ids * mask, attention_mask=mask.long(), labels=ids.masked_fill(~mask, -100))


def gradients(model, forward=None):
    """The loss, and the gradients by name."""
    model.zero_grad()
    loss = (model if forward is None else forward)(**batch()).loss
    loss.backward()
    return {"loss": loss.detach()} | {name: each.grad for name, each in learning(model).items()}


def changes(model, train):
    """By how much `train()` moves each parameter that learns."""

    def values():
        return {name: getattr(each, "full_tensor", each.clone)().detach() for name, each in learning(model).items()}

    before = values()
    train()
    return {name: each - before[name] for name, each in values().items()}


def assert_near(found, expected, allowed):
    assert found.keys() == expected.keys()
    errors = {name: float((found[name] - each).norm() / each.norm()) for name, each in expected.items()}
    assert all(each < allowed for each in errors.values()), sorted(errors.items(), key=lambda each: -each[1])[:5]


@contextmanager
def through_our_kernels(ops):
    """Nothing in the block falls back, and cpu_simd's backward kernel of each of these ops runs."""
    with kc.use(strict=True), torch.autograd.profiler.profile() as profile:
        yield
    names = {each.name() for each in profile.kineto_results.events()}
    ran = {found[1] for name in names if (found := re.fullmatch(r"kc::(\w+) cpu_simd/\w+ backward", name))}
    assert ops <= ran, f"no backward kernel ran for {sorted(ops - ran)}"
