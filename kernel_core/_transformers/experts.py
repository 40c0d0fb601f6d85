"""Transformers' ways to run a stack of experts, which a recording takes as one call of the `experts` op.

They loop over the chosen experts or sort by them, so no recording can follow them. They are known by their code, and
only while nothing that they call has been patched. All that they leave to the module, as its gate, is recorded.
"""

import dis
import importlib
import inspect
import os
import sys
from collections.abc import Callable, Iterator
from functools import cache, partial
from itertools import pairwise
from types import CodeType, FunctionType, ModuleType
from typing import Any, NoReturn

import torch

from .._ops.op import OPS
from .._programs.graph import Graph, Node
from .._programs.lowering import lower, plugins_kernel
from .._programs.matching import Matcher
from .._programs.proxies import Handle, handle_of
from .._programs.recorder import SUMMARIES, Recorder
from .._programs.sizes import Symbol
from .._programs.watch import ABSENT

STACKS = ("gate_up_proj", "down_proj")
_MOST_WRAPPERS = 16
_HOME = "transformers.integrations.moe"
_SHARED = ("auto_experts_forward", "batched_mm_experts_forward", "grouped_mm_experts_forward")
# What the shared functions ask a module: the answer under which they compute the op, and what another means.
_FLAGS = {
    "has_gate": (True, "has no gate"),
    "has_bias": (False, "has biases"),
    "is_transposed": (False, "holds its weights transposed"),
    "has_post_expert_norm": (False, "normalizes each expert's output"),
    "_is_expert_parallel": (False, "is given choices that name none of its experts"),
}
# Any other attribute is one that a later Transformers has added, with a meaning that is not known here.
_KNOWN = {
    *(*_FLAGS, *STACKS, "num_experts", "_apply_gate", "act_fn"),
    *("up_proj", "up_proj_bias", "gate_up_proj_bias", "down_proj_bias", "_apply_post_expert_norm"),
}


def _summary(recorder: Recorder, function: Handle) -> Callable[..., Any] | None:
    real = function.value
    is_shared = real.__globals__.get("__name__") == _HOME and real.__code__.co_name in _SHARED
    if not (is_shared or _is_the_loop(real.__code__)):
        return None
    assert function.ref is not None
    recorder.reads.require(f"{function.ref.text} is {recorder.reads.constant(real).text}", function.ref.tier)
    return partial(_mixture, recorder, real, is_shared)


SUMMARIES.append(_summary)


def _is_the_loop(code: CodeType) -> bool:
    """The eager `forward` that most families have copied from Mixtral's."""
    return (
        "one_hot" in code.co_names and STACKS[0] in code.co_names and _HOME in sys.modules and _steps(code) == _loop()
    )


@cache
def _loop() -> object:
    module = importlib.import_module("transformers.models.mixtral.modeling_mixtral")
    code = inspect.unwrap(module.MixtralExperts.forward).__code__
    return _steps(code) if code.co_filename == module.__file__ else None


def _steps(code: CodeType) -> object:
    return code.co_varnames[: code.co_argcount], [(each.opname, each.argval) for each in dis.get_instructions(code)]


def _mixture(recorder: Recorder, function: FunctionType, is_shared: bool, /, *args: Any, **kwargs: Any) -> Any:
    module, *given = inspect.signature(function, follow_wrapped=False).bind(*args, **kwargs).args

    def refuse(reason: str) -> NoReturn:
        recorder.refusal = recorder.refusal or f"{getattr(handle_of(module), 'kind', object).__name__} {reason}"
        recorder.refuse(reason)

    for reason in _surprises(recorder, function, set()):
        refuse(reason)
    for name, (needed, otherwise) in _FLAGS.items() if is_shared else ():
        if bool(getattr(module, name, False)) != needed:
            refuse(otherwise)
    x, indices, weights = map(recorder.operand, given)
    stacks = [recorder.operand(getattr(module, name)) for name in STACKS]
    if any(type(each) is not Node or each.ndim != 3 or each.shape[0] != module.num_experts for each in stacks):
        refuse("does not hold one matrix for each of its experts")

    def own_gate(both: Any) -> Any:
        gate, up = both.chunk(2, dim=-1)
        return module.act_fn(gate) * up

    activation = _activation(recorder, module._apply_gate if is_shared else own_gate, x, stacks[1].shape[2])
    if activation is None:
        refuse("has a gate that is not SiLU or a GELU of one half, times the other")
    gate_up, down = (each.matrix[0] if each.matrix else each for each in stacks)
    is_quantized = gate_up.dtype is None or down.dtype is None
    arguments = dict(x=x, gate_up=gate_up, down=down, indices=indices, weights=weights, activation=activation)
    made = recorder.graph.op(OPS["experts"], (), arguments | dict(quantize_input=is_quantized))
    if not is_quantized and x.device.type != "cpu" and plugins_kernel(recorder.graph, made) is None:
        refuse(f"has no kernel on {x.device.type}")  # the reference would make the host wait
    return recorder.tensor(made)


def _activation(recorder: Recorder, gate_of: Callable[[Any], Any], x: Node, inner: int) -> str | None:
    """From a program of its own, on any number of rows. What the code reads is guarded with all the rest."""
    graph, trial = recorder.graph, Graph()
    trial.sizes, trial.facts = sizes, _ = graph.sizes, graph.facts
    name = f"pairs{len(sizes.symbols)}_"
    both = Node("input", name, shape=(sizes.new(name, Symbol(3, 2)), 2 * inner), dtype=x.dtype, device=x.device)
    recorder.graph = trial
    try:
        trial.outputs = recorder.operand(gate_of(recorder.tensor(both))), []
        is_asked = name in sizes.asked
        lower(Matcher(trial))
    finally:
        recorder.graph = graph
        assumed = [each for each in sizes.guards if name in each]
        for each in assumed:
            del sizes.guards[each]
    out = trial.outputs[0]
    if is_asked or assumed or any(each.kind == "kept" for each in trial.nodes):
        return None
    if type(out) is not Node or out.dtype != x.dtype or (out := _uncast(out, x)).fn is not OPS["gated_activation"]:
        return None
    halves = [(each.name, each.args, each.shape[1:]) for each in (_uncast(out.kwargs[n], x) for n in ("gate", "up"))]
    is_plain = halves == [("narrow", (both, 1, start, 1), (inner,)) for start in (0, inner)]
    return out.kwargs["activation"] if is_plain else None


def _uncast(node: Node, x: Node) -> Node:
    """Without a cast to float32 or back, since kernels compute in that anyway."""
    is_idle = node.name == "to" and {node.dtype, node.args[0].dtype} == {x.dtype, torch.float32}
    return node.args[0] if is_idle and x.dtype.itemsize < 4 else node


def _surprises(recorder: Recorder, function: FunctionType, seen: set[object]) -> Iterator[str]:
    """Why the function, with those of its file that it calls, may not do what it did as shipped. All is watched."""
    watch = recorder.reads.fixed
    code = watch.field(function, "__code__")
    for name in _asked_of_self(code):
        if name not in _KNOWN:
            yield f"is run by code that reads its {name}"
    names, tables = _names(code), [function.__globals__]
    for name in names:
        if not _is_shipped(recorder.reads.lookup(torch.Tensor, name)):
            yield f"is run by code that may call Tensor.{name}, which has been patched"
    for table in tables:
        for name in names:
            value = watch.entry(table, name)
            if type(value) is ModuleType and value.__name__.partition(".")[0] == "torch":
                tables += [vars(value)] * all(vars(value) is not each for each in tables)
            elif value is not ABSENT and not _is_shipped(value):
                yield f"is run by code that calls {name}, which has been patched"
            elif type(value) is FunctionType and value.__globals__ is function.__globals__ and value not in seen:
                seen.add(value)
                yield from _surprises(recorder, value, seen)
    if function.__globals__.get("__name__") == _HOME and not _is_shipped(function):
        yield f"is run by {code.co_name}, which has been patched"


def _names(code: CodeType) -> list[str]:
    return [*code.co_names, *(name for each in code.co_consts if type(each) is CodeType for name in _names(each))]


def _asked_of_self(code: CodeType) -> Iterator[str]:
    for first, then in pairwise(dis.get_instructions(code)):
        loaded = first.argval[-1] if type(first.argval) is tuple and "LOAD_FAST" in first.opname else first.argval
        if "LOAD_" in first.opname and loaded == "self" and then.opname in ("LOAD_ATTR", "LOAD_METHOD"):
            yield then.argval


def _is_shipped(value: Any, depth: int = 0) -> bool:
    """Whether it is no code at all, or that of torch or Transformers, and so is all that it wraps."""
    if not callable(value):
        return True
    if isinstance(value, torch.nn.Module) or depth > _MOST_WRAPPERS:
        return False
    if type(value) is FunctionType:
        folders = (os.path.dirname(sys.modules[name].__file__ or "") + os.sep for name in ("torch", "transformers"))
        is_own = value.__code__.co_filename.startswith(tuple(folders))
    else:
        kind = value if isinstance(value, type) else type(value)
        is_own = kind is type(cache(id)) or kind.__module__.partition(".")[0] in ("builtins", "torch", "transformers")
    wrapped = inspect.getattr_static(value, "__wrapped__", None)
    return is_own and not inspect.ismethod(value) and _is_shipped(wrapped, depth + 1)
