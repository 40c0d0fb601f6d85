"""How an op is declared, ours and an outsider's alike."""

import inspect
import typing
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any, Literal, TypeVar

from .._errors import ArgumentError, as_list, bad_argument, kind_of
from .arguments import Arguments
from .op import OPS, Autocast, Op, Outputs, Slack
from .parameters import Parameter, is_tensor_hint, parameters_of
from .samples import declared_samples
from .tolerance import declared_tolerance

_F = TypeVar("_F", bound=Callable[..., Any])
Rule = Literal["keep", "lower", "widest", "float32"]


def declare(
    name: str,
    *,
    composite: bool = False,
    growing: Mapping[str, int] | None = None,
    samples: Iterable[Any] | Mapping[str, Any] | Callable[..., Any] | None = None,
    tolerance: object = None,
    mutates: Iterable[str] = (),
    autocast: Rule | tuple[Rule, Sequence[str]] | tuple[Rule, Sequence[str], str] | None = None,
    outputs: Outputs | None = None,
    check_data: Callable[[Arguments], None] | None = None,
    slack: Slack | None = None,
    round_inputs: Callable[[Arguments], Arguments] | None = None,
    body: bool = True,
    kept_for: Mapping[str, Iterable[str]] | None = None,
) -> Callable[[_F], _F]:
    """Make an annotated, deterministic torch function an op named "namespace::name". Its body is the reference.

    The body of a `composite` calls other ops. Running it, with those dispatched as usual, is the candidate "parts".
    `growing` gives the axis along which an argument grows from call to call, as a cache does, and promises that its
    length changes only those calls of the body that get that very tensor. That makes choosing cheaper.

    `samples` are inputs for the conformance suite: a list, a dict by name, or a function (of nothing, or of a dtype)
    that returns either. Each is a tuple of arguments, a dict of them, or a function of `t` that returns one, where
    `t(*shape)` draws a tensor in the dtype under test. `tolerance` is `(rtol, atol)`, or a dict of those by dtype.
    `mutates` names the tensors that the op writes to. `autocast` is a rule for all floating arguments, or (rule,
    names), or (rule, names, the aten op whose widening it follows); without it, the reference serves such calls.
    `kept_for` gives, for a tensor, the only arguments whose gradients depend on its values. Otherwise it is not kept.

    The next four take the arguments as a dict. `outputs` raises `ArgumentError` if their shapes and dtypes do not fit,
    and returns a (shape, dtype) for each result; of tensors or specs alike, it reads `shape`, `ndim` and `dtype`.
    `check_data` looks at their values, on a CPU. For the oracle, in float64: `slack` gives the absolute error that they
    justify beyond the tolerance, which a composite also gets from its parts; and `round_inputs` performs a rounding
    that is part of the op's meaning. With `body=False` the function is a signature, and a reference backend defines it.
    """
    written = tuple(as_list(mutates or ()))
    if not all(isinstance(each, str) for each in written):
        raise bad_argument("mutates", kind_of(mutates), "names of tensor parameters", of="define_op")
    if not isinstance(composite, bool) or (composite and not body):
        raise bad_argument("composite", kind_of(composite), "False, or True for an op with a body", of="define_op")
    if growing is not None and not (
        composite and isinstance(growing, Mapping) and all(type(axis) is int for axis in growing.values())
    ):
        raise bad_argument("growing", kind_of(growing), "a composite's dict from arguments to axes", of="define_op")
    if kept_for is not None and not isinstance(kept_for, Mapping):
        raise bad_argument("kept_for", kind_of(kept_for), "a dict from tensors to lists of tensors", of="define_op")
    readers = {kept: as_list(names) for kept, names in (kept_for or {}).items()}
    functions: dict[str, Any] = dict(outputs=outputs, check_data=check_data, slack=slack, round_inputs=round_inputs)
    for option, given in functions.items():
        if not callable(given) and (given is not None or (option == "outputs" and not body)):
            raise bad_argument(option, kind_of(given), "a function of the arguments", of="define_op")

    def register(fn: _F) -> _F:
        if not callable(fn):
            raise bad_argument("body", kind_of(fn), "a function", of="define_op")
        if name in OPS and (earlier := _origin(OPS[name].declaration)) != _origin(fn):
            raise ArgumentError(f"define_op: {name} is already defined, by {earlier}; choose another name")
        try:
            signature = inspect.signature(fn, eval_str=True)
        except NameError as error:
            raise ArgumentError(f"{name}: an annotation cannot be resolved: {error}") from None
        parameters = parameters_of(signature, name)
        _require_tensors("mutates", written, parameters, name)
        _require_tensors(
            "growing", growing or (), [each for each in parameters if not each.many and not each.or_quantized], name
        )
        _require_tensors(
            "kept_for", [*readers, *(each for names in readers.values() for each in names)], parameters, name
        )
        OPS[name] = Op(
            name,
            declaration=fn,
            body=fn if body and "::" in name else None,  # the built-in references come from a backend
            parts=fn if composite else None,
            growing=dict(growing or {}),
            parameters=parameters,
            returns=_count_returns(signature.return_annotation, name),
            mutates=written,
            autocast=_autocast(autocast, [each for each in parameters if each.name not in written], name),
            tolerance=declared_tolerance(tolerance),
            samples=declared_samples(samples, parameters),
            kept_for={kept: frozenset(names) for kept, names in readers.items()},
            **functions,
        )
        return fn

    return register


def _origin(fn: Callable[..., Any]) -> str:
    """A function may define its op again, as when a notebook's cell is run twice."""
    return f"{getattr(fn, '__module__', '')}.{getattr(fn, '__qualname__', type(fn).__name__)}"


def _require_tensors(option: str, names: Iterable[str], parameters: Sequence[Parameter], op: str) -> None:
    tensors = [each.name for each in parameters if each.kind == "tensor"]
    for unknown in [name for name in names if name not in tensors]:
        raise bad_argument(option, repr(unknown), f"tensor parameters of {op}: {tensors}", of="define_op")


def _autocast(given: Any, read: Sequence[Parameter], op: str) -> Autocast | None:
    if given is None:
        return None
    detailed = isinstance(given, tuple) and len(given) in (2, 3) and isinstance(given[1], (list, tuple))
    rule, names, *aten_op = given if detailed else (given, [each.name for each in read if each.kind == "tensor"])
    if rule not in typing.get_args(Rule):
        raise bad_argument("autocast", kind_of(rule), "'keep', 'lower', 'widest' or 'float32'", of="define_op")
    _require_tensors("autocast", names, read, op)
    lists = [each.name for each in read if each.many and each.name in names]
    if lists and rule != "keep":
        expected = f"'keep' or None, since the list of tensors '{lists[0]}' cannot be cast"
        raise bad_argument("autocast", repr(rule), expected, of="define_op")
    return Autocast(rule, tuple(names), *aten_op)


def _count_returns(hint: object, op: str) -> int:
    if hint is None or is_tensor_hint(hint):
        return 0 if hint is None else 1
    results = typing.get_args(hint)
    if typing.get_origin(hint) is tuple and len(results) > 1 and all(map(is_tensor_hint, results)):
        return len(results)
    raise ArgumentError(f"{op}: annotate the result as Tensor, as a tuple of two or more Tensors, or as None")
