"""A short cut for the usual cache miss: a call that differs from an earlier one only in its tensors' sizes and strides.

Decoding makes such a call for each token. What does not depend on sizes is kept: the binding of names, the checks of
single arguments, the device, and the way to each kernel. The contract's shape checks and the choice run again.
"""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

from .._errors import ArgumentError
from .._plugins.registration import Registered
from .._selection.choice import Request
from .._specs import TensorSpec, resized
from .request import Prepared, check_writable


@dataclass(frozen=True)
class Form:
    prepared: Prepared  # of the earlier call
    tensors: list[tuple[str, int | None]]  # each tensor's name, and its position unless it was given by name
    scope: object  # its key, kept alive since the form's holds only the address
    runners: dict[Registered, Callable[..., Any]] = field(default_factory=dict)

    def request(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Request:
        """What `prepare` would make of a call of this form."""
        op, earlier, device, needs_grad, reference_only, named = self.prepared.request
        arguments = earlier.copy()
        for name, position in self.tensors:
            arguments[name] = resized(earlier[name], kwargs[name] if position is None else args[position])
        for name in op.mutates:
            check_writable(op, name, arguments[name])
        if op.outputs is not None:
            try:
                op.outputs(**arguments)
            except ArgumentError as error:
                raise ArgumentError(f"{op.name}: {error}") from None
        return Request(op, arguments, device, needs_grad, reference_only, named)


def form_of(prepared: Prepared, args: tuple[Any, ...], scope: object) -> Form | None:
    """None for a call whose kernel gets other tensors than those given, or lists of them."""
    op, arguments = prepared.request.op, prepared.request.arguments
    if prepared.casts or prepared.joining or not prepared.has_tensors:
        return None
    tensors = []
    for position, parameter in enumerate(op.parameters):
        if parameter.many and parameter.holds_tensors:
            return None
        if type(arguments[parameter.name]) is TensorSpec:
            tensors.append((parameter.name, position if position < len(args) else None))
    return Form(prepared, tensors, scope)
