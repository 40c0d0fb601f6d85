"""`.to()` and its kin, for a layer with quantized or frozen weights."""

from collections.abc import Callable
from typing import TypeVar

from torch import Tensor, nn

from .._torch import module_tables
from ..stored import stored
from .packed import PackedWeight

_M = TypeVar("_M", bound=nn.Module)


def own_packed_weights(module: nn.Module) -> dict[str, PackedWeight]:
    return {name: each for name, each in module_tables(module)[0].items() if isinstance(each, PackedWeight)}


@stored
def convert(module: _M, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> _M:
    """Stands for `_apply`, which is behind `.to()` and its kin, and would work on the floats."""
    parameters, packed = module_tables(module)[0], own_packed_weights(module)
    try:
        for name, weight in packed.items():
            if weight.whole:
                gradient, weight.grad, parameters[name] = weight.grad, None, None
                weight.rebind(weight.store.converted(fn))
                weight.grad = None if gradient is None else fn(gradient)
        return type(module)._apply(module, fn, *([] if recurse else [recurse]))  # type: ignore[no-any-return, no-untyped-call]
    finally:
        parameters.update(packed)
