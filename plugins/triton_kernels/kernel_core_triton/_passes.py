"""A kernel's launchers, and the backward pass that goes with a forward one."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from torch import Tensor

from ._buffers import Buffer, dense_strides, layouts_of
from ._draft import Draft, drafted
from ._target import Target


class Launchers(NamedTuple):
    """The last two are None for a kernel without a backward pass of its own."""

    run: Callable[..., Any]
    saving: Any
    gradients: Any

    def passes(self, target: Target, given: dict[str, Any], *, saves: bool, like: Draft | None = None) -> list[Draft]:
        """The forward pass and, if it `saves`, the backward one as it will be drafted for dense gradients."""
        forward = drafted(self.saving if saves else self.run, target, given, like)
        if not saves:
            return [forward]
        result, saved = forward.result
        grads = [Buffer("", each.shape, dense_strides(each.shape), each.dtype) for each in as_outputs(result)]
        return [forward, self.backward(target, grads, saved, needs=trainable(given), **options(given))[0]]

    def backward(
        self, target: Target, grads: Sequence[Any], saved: Sequence[Any], **others: Any
    ) -> tuple[Draft, list[str]]:
        """Also gives the names that its plan has for `grads` and `saved`."""
        given = layouts_of({f"_given{index}": each for index, each in enumerate((*grads, *saved))})
        buffers = tuple(given.values())
        others = layouts_of(others) | dict(grads=buffers[: len(grads)], saved=buffers[len(grads) :])
        return drafted(self.gradients, target, others), list(given)


def trainable(given: dict[str, Any]) -> tuple[str, ...]:
    return tuple(name for name, each in given.items() if type(each) is Buffer and each.requires_grad)


def options(given: dict[str, Any]) -> dict[str, Any]:
    """What a backward pass gets by name: all but the tensors, so a quantized weight too."""
    return {name: each for name, each in given.items() if not isinstance(each, (Buffer, Tensor))}


def as_outputs(result: Any) -> tuple[Any, ...]:
    return result if isinstance(result, tuple) else (result,)
