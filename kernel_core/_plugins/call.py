"""A call as hooks see it."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Any

from .._specs import Device, QuantizedSpec, TensorSpec
from ..stored import public


@public
@dataclass(frozen=True, eq=False, init=False)
class Call(Mapping[str, Any]):
    """One call's metadata. `call[name]` is a `TensorSpec`, a `QuantizedSpec` or a plain value, defaults included."""

    op: str
    arguments: Mapping[str, Any]
    device: Device
    needs_grad: bool = False

    def __init__(self, op: str, arguments: Mapping[str, Any], device: Device, needs_grad: bool = False) -> None:
        fields = self.__dict__  # twice as fast as a frozen dataclass's own way, and every cache miss makes one
        fields["op"], fields["arguments"], fields["device"], fields["needs_grad"] = op, arguments, device, needs_grad

    def __getitem__(self, name: str) -> Any:
        return self.arguments[name]

    def __iter__(self) -> Iterator[str]:
        return iter(self.arguments)

    def __len__(self) -> int:
        return len(self.arguments)

    def __str__(self) -> str:
        return f"{self.op}({listed(self.arguments)}) on {self.device}"


def listed(arguments: Mapping[str, Any]) -> str:
    return ", ".join(f"{name}={shown(value)}" for name, value in arguments.items() if value is not None)


def shown(value: object) -> str:
    if isinstance(value, (list, tuple)):
        return f"[{', '.join(map(shown, value))}]"
    return str(value) if isinstance(value, (TensorSpec, QuantizedSpec)) else repr(value)
