"""Ops defined outside the core."""

import functools
import inspect
import re
import typing
from collections.abc import Callable, Iterable, Mapping
from typing import Any, Literal

import torch

from .._contracts.declared import declared_samples, declared_tolerance
from .._contracts.op import OPS, Autocast, Op
from .._contracts.parameters import parameters_of
from .._errors import ArgumentError, bad_argument, kind_of
from .dispatch import entry_point

_Function = Callable[..., Any]


def define_op(
    name: str,
    *,
    samples: Iterable[Any] | Mapping[str, Any] | _Function | None = None,
    tolerance: object = None,
    mutates: Iterable[str] = (),
    autocast: Literal["keep", "lower", "widest", "float32"] | None = None,
) -> Callable[[_Function], _Function]:
    """Make an annotated, deterministic torch function an op named "namespace::name". The body is its reference.

    `samples` are inputs for the conformance suite: each a tuple of arguments or a dict of them, given as a list, a
    dict by name, or a function (of nothing, or of a dtype) that returns either. `tolerance` is `(rtol, atol)`, or a
    dict of those by dtype. `mutates` names the tensors that the op writes to. `autocast` says how floating arguments
    are cast under autocast; without it, only the body can know, and it serves those calls.
    """
    if not isinstance(name, str) or not re.fullmatch(r"[A-Za-z_]\w*::[A-Za-z_]\w*", name, re.ASCII):
        raise bad_argument("name", kind_of(name), "'namespace::name', such as 'acme::swish'", of="define_op")
    if autocast not in (None, "keep", "lower", "widest", "float32"):
        raise bad_argument("autocast", kind_of(autocast), "'keep', 'lower', 'widest' or 'float32'", of="define_op")
    if not isinstance(mutates, Iterable | None):
        raise bad_argument("mutates", kind_of(mutates), "names of tensor parameters", of="define_op")
    written = (mutates,) if isinstance(mutates, str) else tuple(mutates or ())

    def define(body: _Function) -> _Function:
        if not callable(body):
            raise bad_argument("body", kind_of(body), "a function", of="define_op")
        earlier = OPS[name].body if name in OPS else None
        if earlier is not None and _origin(earlier) != _origin(body):
            raise ArgumentError(f"define_op: {name} is already defined, by {_origin(earlier)}; choose another name")
        parameters = parameters_of(body, name)
        tensors = [each.name for each in parameters if each.kind == "tensor"]
        for unknown in set(written) - set(tensors):
            raise bad_argument("mutates", repr(unknown), f"tensor parameters of {name}: {tensors}", of="define_op")
        cast = tuple(each for each in tensors if each not in written)
        lists = [each.name for each in parameters if each.many and each.name in cast]
        if lists and autocast not in (None, "keep"):
            expected = f"'keep' or None, since the list of tensors '{lists[0]}' cannot be cast"
            raise bad_argument("autocast", repr(autocast), expected, of="define_op")
        op = Op(
            name,
            parameters,
            declared_tolerance(tolerance),
            declared_samples(samples, parameters),
            returns=_count_returns(body, name),
            mutates=written,
            autocast=Autocast(autocast, cast) if autocast else None,
            body=body,
        )
        call = functools.update_wrapper(entry_point(op), body, updated=())
        OPS[name] = op
        return call

    return define


def _origin(body: _Function) -> str:
    """A function may define its op again, as when a notebook's cell is run twice."""
    return f"{getattr(body, '__module__', '')}.{getattr(body, '__qualname__', type(body).__name__)}"


def _count_returns(body: _Function, name: str) -> int:
    hint = inspect.signature(body, eval_str=True).return_annotation
    if hint is None or hint is torch.Tensor:
        return 0 if hint is None else 1
    items = typing.get_args(hint)
    if typing.get_origin(hint) is tuple and len(items) > 1 and set(items) == {torch.Tensor}:
        return len(items)
    raise ArgumentError(f"{name}: annotate the result as Tensor, as a tuple of two or more Tensors, or as None")
