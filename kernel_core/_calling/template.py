"""A short cut for the usual cache miss: a call that differs from an earlier one only in its tensors' sizes and strides.

Decoding makes such a call for each token. What does not depend on sizes is kept: the binding of names, the checks of
single arguments, the device, the way to each kernel, and the choice unless a kernel or a profile looks at sizes.
"""

import struct
from collections.abc import Callable
from functools import partial
from typing import Any

from .._ops.arguments import Arguments
from .._plugins.call import Call
from .._plugins.registration import Registered
from .._specs import TensorSpec, spec_with
from .plan import Plan
from .request import CheckedCall, check_writable


class CallTemplate:
    """For the calls whose native keys begin with the same `start` bytes. The rest are (size, stride) pairs."""

    def __init__(
        self, checked: CheckedCall, args: tuple[Any, ...], kwargs: Arguments, start: int, scope: object
    ) -> None:
        self.checked, self._op, self._earlier = checked, checked.request.op, checked.request.arguments
        self.scope = scope  # its key, kept alive since the template's holds only the address
        self.runners: dict[Registered, Callable[..., Any]] = {}
        self.plan: Plan | None = None  # an earlier call's, if its choice holds for all sizes
        # Each tensor's name, and its position unless it was given by name, in the order of the key.
        given = [*zip(self._earlier, range(len(args)), strict=False), *((name, None) for name in kwargs)]
        self._tensors = [(name, at) for name, at in given if type(self._earlier.get(name)) is TensorSpec]
        self._start = start

    def arguments(self, key: bytes) -> Arguments:
        """The specs and values that `check_call` would make of such a call."""
        arguments, end = self._earlier.copy(), 0
        pairs = struct.unpack_from(f"{(len(key) - self._start) // 8}q", key, self._start)
        for name, _ in self._tensors:
            spec = arguments[name]
            first, end = end, end + 2 * len(spec.shape)
            shape, strides = pairs[first:end:2], pairs[first + 1 : end : 2]
            if shape != spec.shape or strides != spec.strides:
                arguments[name] = spec_with(spec, shape=shape, strides=strides)
        for name in self._op.mutates:
            check_writable(self._op, name, arguments[name])
        return self._op.checked(arguments, each_is_checked=True)

    def same_plan(self, plan: Plan, key: bytes, args: tuple[Any, ...], kwargs: Arguments) -> Plan:
        """For an op that writes to nothing. Its checks read the tensors themselves, which spares making specs."""
        arguments = self._earlier.copy()
        for name, position in self._tensors:
            arguments[name] = kwargs[name] if position is None else args[position]
        self._op.checked(arguments, each_is_checked=True)
        return Plan(plan.run, plan.kernel, partial(self._call_like, plan, key), plan.fallback, plan.op, plan.scope)

    def _call_like(self, plan: Plan, key: bytes) -> Call:
        return Call(plan.call.op, self.arguments(key), plan.call.device, plan.call.needs_grad)


def suits_a_template(checked: CheckedCall) -> bool:
    """Not so a call whose kernel gets other tensors than those given, or lists of them."""
    lists = any(each.many and each.holds_tensors for each in checked.request.op.parameters)
    return checked.has_tensors and not (checked.casts or checked.joining or lists)
