"""The record of an op's contract, and the table of all ops."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any, Literal

import torch

from .._errors import ArgumentError, did_you_mean
from .inputs import Samples
from .parameters import REQUIRED, Parameter, parameters_of
from .tolerance import Tolerance

Output = tuple[tuple[int, ...], torch.dtype]
Arguments = dict[str, Any]


@dataclass(frozen=True)
class Autocast:
    """How autocast treats an op's tensors, after the torch op that it stands for.

    "lower" casts `arguments` to autocast's dtype, "widest" to the widest among them, and "float32" to float32 on the
    devices where torch does that for `aten_op`.
    """

    rule: Literal["keep", "lower", "widest", "float32"] = "keep"
    arguments: tuple[str, ...] = ()
    aten_op: str | None = None


@dataclass(frozen=True, eq=False, repr=False)
class Op:
    """An op's contract. Plugins may read `name` and `mutates`."""

    name: str
    parameters: tuple[Parameter, ...]
    tolerance: Mapping[torch.dtype, Tolerance]
    samples: Samples
    # Checks the arguments against each other and gives the outputs' shapes and dtypes. None: `body` decides both.
    outputs: Callable[..., list[Output]] | None = None
    returns: int = 1
    mutates: tuple[str, ...] = ()
    # None: the rule is unknown, so only `body` serves calls under autocast.
    autocast: Autocast | None = field(default_factory=Autocast)
    # Checks what metadata cannot show, on each call with CPU tensors; elsewhere it would stall the device.
    check_data: Callable[[Arguments], None] | None = None
    # The absolute error, beyond the tolerance, that these float64 arguments justify in each element of the output.
    slack: Callable[[Arguments, torch.dtype], torch.Tensor | float] | None = None
    # For a chain of steps, in place of `slack`: these float64 arguments with random errors as large as a kernel's own.
    jittered: Callable[[Arguments, torch.dtype, torch.Generator], Arguments] | None = None
    # Performs, ahead of the float64 reference, a rounding that is part of the op's meaning.
    rounded: Callable[[Arguments], Arguments] | None = None
    body: Callable[..., Any] | None = None

    def __repr__(self) -> str:
        return f"Op({self.name!r})"

    def bind(self, args: tuple[Any, ...], kwargs: Mapping[str, Any]) -> Arguments:
        """Every parameter's value, unchecked, in the order of the parameters."""
        arguments: Arguments = {}
        positional = named = 0
        for parameter in self.parameters:
            name = parameter.name
            if positional < len(args) and not parameter.keyword_only:
                if name in kwargs:
                    raise ArgumentError(f"{self.name}: argument '{name}' was given twice, by position and by name")
                arguments[name] = args[positional]
                positional += 1
            elif name in kwargs:
                arguments[name] = kwargs[name]
                named += 1
            else:
                arguments[name] = parameter.default
        if named < len(kwargs):
            unknown = next(name for name in kwargs if name not in arguments)
            hint = did_you_mean(unknown, [*arguments, "backend", "device_type"])
            raise ArgumentError(f"{self.name}: unknown argument '{unknown}'; it takes {', '.join(arguments)}.{hint}")
        if positional < len(args):
            names = ", ".join(list(arguments)[:positional])
            raise ArgumentError(f"{self.name}: got {len(args)} positional arguments, expected at most {names}")
        for name, value in arguments.items():
            if value is REQUIRED:
                raise ArgumentError(f"{self.name}: argument '{name}' is missing")
        return arguments

    def checked(self, arguments: Arguments) -> Arguments:
        """The arguments, tensors or specs, as kernels get them; `ArgumentError` if they break the contract."""
        try:
            arguments = {each.name: each.checked(arguments[each.name]) for each in self.parameters}
            if self.outputs is not None:
                self.outputs(**arguments)
        except ArgumentError as error:
            raise ArgumentError(f"{self.name}: {error}") from None
        return arguments


OPS: dict[str, Op] = {}


def contract(**fields: Any) -> Callable[[Callable[..., list[Output]]], Op]:
    """Make a built-in op of a function that has the op's signature, checks its arguments and describes its outputs."""

    def define(outputs: Callable[..., list[Output]]) -> Op:
        name = outputs.__name__
        OPS[name] = Op(name, parameters_of(outputs, name), outputs=outputs, **fields)
        return OPS[name]

    return define
