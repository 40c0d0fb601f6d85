"""A short cut for the usual cache miss: a call that differs from an earlier one only in its tensors' sizes and strides.

Decoding makes such a call for each token. What does not depend on sizes is kept: the binding of names, the checks of
single arguments, the device, the way to each kernel, and the choice unless a kernel or a profile looks at sizes.
"""

from collections.abc import Callable
from typing import Any

from .._errors import ArgumentError
from .._ops.arguments import Arguments
from .._plugins.registration import Registered
from .._specs import TensorSpec, resized
from .plan import Plan
from .request import CheckedCall, check_writable


class CallTemplate:
    def __init__(self, checked: CheckedCall, args: tuple[Any, ...], scope: object) -> None:
        self.checked, self._op, self._earlier = checked, checked.request.op, checked.request.arguments
        self.scope = scope  # its key, kept alive since the template's holds only the address
        self.runners: dict[Registered, Callable[..., Any]] = {}
        self.plan: Plan | None = None  # an earlier call's, if its choice holds for all sizes
        # Each tensor's name, its position unless it was given by name, and its earlier spec.
        self._tensors = [
            (name, position if position < len(args) else None, spec)
            for position, (name, spec) in enumerate(self._earlier.items())
            if type(spec) is TensorSpec
        ]

    def arguments(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Arguments:
        """The specs and values that `check_call` would make of such a call."""
        op, arguments = self._op, self._earlier.copy()
        for name, position, spec in self._tensors:
            arguments[name] = resized(spec, kwargs[name] if position is None else args[position])
        for name in op.mutates:
            check_writable(op, name, arguments[name])
        if op.outputs is not None:
            try:
                op.outputs(arguments)
            except ArgumentError as error:
                raise ArgumentError(f"{op.name}: {error}") from None
        return arguments


def suits_a_template(checked: CheckedCall) -> bool:
    """Not so a call whose kernel gets other tensors than those given, or lists of them."""
    lists = any(each.many and each.holds_tensors for each in checked.request.op.parameters)
    return checked.has_tensors and not (checked.casts or checked.joining or lists)
