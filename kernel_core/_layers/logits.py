"""What is known of logits that have not been computed: enough to give their loss by `linear_cross_entropy`."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from math import inf, isclose
from typing import Any

import torch
from torch import Tensor

from .. import ops
from .._calling.autocast import autocast_dtype
from .._frozen import is_frozen, values_of
from .._quantized import QuantizedWeight
from .._selection import scope
from .._torch import fits_storage, plain_modes, version_of, without_saved_tensor_hooks
from .arithmetic import project
from .values import Matrix

aten = torch.ops.aten
COPIES = (aten._to_copy.default, aten.clone.default)
_SAME = (*COPIES, aten.alias.default, aten.detach.default)
_RESHAPES = (aten.view.default, aten._unsafe_view.default)
_PICKS = (aten.slice.Tensor, aten.select.int)
_INTEGERS = {1: torch.uint8, 2: torch.int16, 4: torch.int32, 8: torch.int64}


@dataclass(frozen=True)
class Form:
    """`rows` of `z = scale * linear(x) + shift`, or with a `cap`, of `cap * tanh(z)`."""

    rows: Tensor  # for each position of the logits, its row of `x`; in rising order
    scale: float = 1.0
    shift: Tensor | None = None
    cap: float | None = None

    def after(self, op: Any, before: Tensor, rest: tuple[Any, ...], result: Tensor) -> "Form | None":
        """The form of `result = op(before, *rest)`, if it has one."""
        widens = result.dtype == torch.float32 and before.itemsize == 2
        if result.shape[-1:] != before.shape[-1:] or not (widens or result.dtype == before.dtype):
            return None
        if op in _SAME or (result.shape == before.shape and op is aten.slice.Tensor):
            return self
        if op in _RESHAPES:
            return replace(self, rows=self.rows.reshape(result.shape[:-1]))
        if op in _PICKS:
            axis = rest[0] % before.ndim if rest else 0
            return replace(self, rows=op(self.rows, axis, *rest[1:])) if axis < self.rows.ndim else None
        if op in (aten.mul.Tensor, aten.div.Tensor) and type(rest[0]) in (int, float) and 0 < rest[0] < inf:
            return self._times(rest[0] if op is aten.mul.Tensor else 1 / rest[0])
        if op is aten.tanh.default and self.cap is None:
            return replace(self, cap=1.0)
        if op is aten.add.Tensor and self.cap is None and result.shape == before.shape and isinstance(rest[0], Tensor):
            other = rest[0]
            if other.shape[-1:] == before.shape[-1:] == (other.numel(),) and not other.requires_grad:
                return replace(self, shift=other.flatten() + (0 if self.shift is None else self.shift))
        return None

    def _times(self, factor: float) -> "Form":
        if self.cap is not None:
            return replace(self, cap=self.cap * factor)
        return replace(self, scale=self.scale * factor, shift=None if self.shift is None else self.shift * factor)


FOLLOWED = (*_SAME, *_RESHAPES, *_PICKS, aten.mul.Tensor, aten.div.Tensor, aten.add.Tensor, aten.tanh.default)


class HeadCall:
    """A call of a linear layer, put off: its operands, and the grad mode, autocast and scope that it was made under.

    The operands are new nodes of autograd's graph, so that asking for their gradient runs nobody's hook twice.
    """

    def __init__(self, x: Tensor, weight: Matrix, bias: Tensor | None, dtype: torch.dtype, *, lent: bool) -> None:
        """`dtype` is that of the layer's weight. One that is `lent` may lose its memory when the model returns."""
        self._scope, self._lower = scope.current.get(), autocast_dtype(x.device.type)
        self._records, self._weight_dtype = torch.is_grad_enabled(), dtype
        self.x, self.bias = x.clone(memory_format=torch.contiguous_format), None if bias is None else bias.clone()
        constant = is_frozen(weight)
        if isinstance(weight, Tensor) and not constant:
            learns = self._records and weight.requires_grad  # a view would follow a later `requires_grad_()`
            weight = weight.clone() if lent else weight.view_as(weight) if learns else weight.detach()
        self.weight = weight
        held = [weight.codes, weight.scales] if isinstance(weight, QuantizedWeight) else [values_of(weight)]
        self._watched = [] if constant else [each.detach() for each in held]
        self._versions, self._marks = self._present_versions(), list(map(_fingerprint, self._watched))
        lowered = self._lower is not None and torch.float64 not in (x.dtype, dtype)
        self.dtype = self._lower if lowered and self._lower else torch.promote_types(x.dtype, dtype)

    def operands(self) -> list[Tensor]:
        """Those that gradients go to."""
        return [each for each in (self.x, self.weight, self.bias) if isinstance(each, Tensor) and each.requires_grad]

    def _present_versions(self) -> list[int]:
        return [version_of(each) for each in self._watched if not each.is_inference()]

    def _require_weight(self, *, by_value: bool) -> None:
        """Version counters miss writes through `.data`, and those of some optimizers."""
        holds = all(map(fits_storage, self._watched)) and self._versions == self._present_versions()
        if holds and by_value:
            holds = all(map(torch.equal, map(_fingerprint, self._watched), self._marks))
        if not holds:
            raise RuntimeError(
                "these logits were not computed, because of kernelize(fused_loss=True), and now they cannot be: the "
                "head's weight has changed since the model was called. Use them, or keep their .detach(), before "
                "optimizer.step(); or call the model without labels."
            )

    @contextmanager
    def _as_called(self) -> Iterator[None]:
        lower = torch.autocast(self.x.device.type, self._lower, self._lower is not None, cache_enabled=False)
        token = scope.current.set(self._scope)
        try:
            with lower:
                yield
        finally:
            scope.current.reset(token)

    def logits(self) -> Tensor:
        self._require_weight(by_value=True)
        # They may be asked for inside another's checkpoint.
        with without_saved_tensor_hooks(), plain_modes(gradients=self._records), self._as_called():
            if isinstance(self.weight, QuantizedWeight):
                return project(self.x, self.weight, self.bias, self._weight_dtype)
            return ops.linear(self.x, self.weight, self.bias)

    def loss(self, form: Form, target: Tensor, **options: Any) -> Tensor:
        self._require_weight(by_value=False)
        x, bias = self.x.view(-1, self.x.shape[-1]), self.bias
        if len(form.rows) != len(x):
            x = x.index_select(0, form.rows.to(x.device))
        if self._lower is None:
            x = x.to(self.dtype)
        cap = form.cap or 1.0  # the op divides by it again
        if not isclose(scale := form.scale * cap, 1.0, rel_tol=1e-15):
            x, bias = x * scale, None if bias is None else bias * scale
        if form.shift is not None:
            bias = form.shift * cap + (0 if bias is None else bias)
        with self._as_called():
            return ops.linear_cross_entropy(x, self.weight, target, bias, softcap=form.cap, **options)


def _fingerprint(tensor: Tensor) -> Tensor:
    """Each row's bits, summed as integers that wrap round: exact in any order, and one pass over the memory.

    A sum can miss a reordering, or one change to a whole row, such as a negation. Two columns and a row show those.
    """
    bits = tensor.view(_INTEGERS[tensor.itemsize]).flatten(1)
    return torch.cat([bits.sum(1, dtype=bits.dtype), bits[:, 0], bits[:, -1], bits[len(bits) // 2]])
