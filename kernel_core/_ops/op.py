"""The record of an op's contract, and the table of all ops."""

from collections.abc import Callable, Mapping, Set
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch

from .._errors import ArgumentError, did_you_mean
from ..stored import public
from .arguments import Arguments
from .bodies import served_by
from .parameters import REQUIRED, Parameter
from .samples import Samples
from .tolerance import Tolerance

Output = tuple[tuple[int, ...], torch.dtype]
Outputs = Callable[[Arguments], list[Output]]
Slack = Callable[[Arguments, torch.dtype], torch.Tensor | float]


class Autocast(NamedTuple):
    """How autocast treats an op's tensors, after the torch op that it stands for.

    "lower" casts `arguments` to autocast's dtype, "widest" to the widest among them, and "float32" to float32 on the
    devices where torch does that for `aten_op`.
    """

    rule: str
    arguments: tuple[str, ...]
    aten_op: str | None = None


@public
@dataclass(frozen=True, eq=False, repr=False)
class Op:
    """An op's contract. Plugins may use `name`, `mutates` and `definition`; `declare` explains the other fields."""

    name: str
    declaration: Callable[..., Any]
    body: Callable[..., Any] | None  # the declaration, if that is the reference
    parts: Callable[..., Any] | None  # the declaration, if the op is a composite
    growing: Mapping[str, int]
    parameters: tuple[Parameter, ...]
    returns: int
    mutates: tuple[str, ...]
    autocast: Autocast | None
    tolerance: Mapping[torch.dtype, Tolerance]
    samples: Samples
    outputs: Outputs | None
    check_data: Callable[[Arguments], None] | None
    slack: Slack | None
    round_inputs: Callable[[Arguments], Arguments] | None
    kept_for: Mapping[str, frozenset[str]]

    def __repr__(self) -> str:
        return f"Op({self.name!r})"

    def definition(self, /, **arguments: Any) -> Any:
        """A composite's body, with each op in it served by its reference."""
        assert self.parts is not None
        return served_by("references", self.parts, **arguments)

    def gradients_read(self, name: str, learning: Set[str]) -> bool:
        """Whether the gradients of the arguments in `learning` may depend on the values of this one."""
        return name not in self.kept_for or not self.kept_for[name].isdisjoint(learning)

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

    def checked(self, arguments: Arguments, *, each_is_checked: bool = False) -> Arguments:
        """The arguments, tensors or specs, as kernels get them; `ArgumentError` if they break the contract."""
        try:
            if not each_is_checked:
                arguments = {each.name: each.checked(arguments[each.name]) for each in self.parameters}
            if self.outputs is not None:
                self.outputs(arguments)
        except ArgumentError as error:
            raise ArgumentError(f"{self.name}: {error}") from None
        return arguments


OPS: dict[str, Op] = {}
