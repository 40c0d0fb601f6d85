"""The storage behind a quantized or frozen layer's weight, which all views of it share."""

import warnings
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from operator import is_

import torch
from torch import Tensor

from .._frozen import FrozenWeight, values_of
from .._quantized import QuantizedWeight

Matrix = Tensor | QuantizedWeight


@dataclass(eq=False)
class Values:
    """Codes, or a contiguous float tensor: a frozen one, or one that a write to codes has needed.

    `transposed` says that the layer holds its weight as (inputs, outputs). Codes and frozen floats are never so, and
    other floats always lie as the layer has them.

    Codes may stand for several matrices of one shape, as the experts of a mixture do: `stacked` says how many.

    A `frozen` matrix is the private one of `owner`, so ops take it as frozen. Nothing writes to it: a write makes a new
    one, which kernels pack anew. Frozen values with no owner are a tracer's, or a part of others, and refuse writes.
    """

    matrix: Matrix
    dtype: torch.dtype
    transposed: bool
    frozen: bool = False
    owner: FrozenWeight | None = None
    rounded: bool = False  # they are codes, or once were
    stacked: int = 0
    # Of a weight that is being loaded from shards: the tensors that have come so far, by the suffix of their key.
    arriving: dict[str, Tensor] = field(default_factory=dict)

    def __post_init__(self) -> None:
        self.rounded |= isinstance(self.matrix, QuantizedWeight)
        if isinstance(self.matrix, Tensor):
            self.stacked = len(self.matrix) if self.matrix.ndim == 3 else 0

    @property
    def is_open(self) -> bool:
        """Whether these are floats that anyone may hold and write to."""
        return isinstance(self.matrix, Tensor) and not self.frozen

    @property
    def kind(self) -> str:
        """For messages."""
        return "frozen quantized" if self.frozen and self.rounded else "frozen" if self.frozen else "quantized"

    @property
    def shape(self) -> torch.Size:
        if self.stacked and not isinstance(self.matrix, Tensor):
            return torch.Size((self.stacked, self.matrix.shape[0] // self.stacked, self.matrix.shape[1]))
        return torch.Size(self.matrix.shape[:: -1 if self.transposed and not self.is_open else 1])

    def floats(self, *, lent: bool = False) -> Tensor:
        """Open floats themselves, and a new tensor for others. What is `lent` may be private: only read it."""
        matrix = self.matrix
        if isinstance(matrix, Tensor) and (not self.frozen or (lent and not self.transposed)):
            return matrix
        with torch.inference_mode(False):  # it may come to stay
            if isinstance(matrix, Tensor):
                return (matrix.T if self.transposed else matrix).clone(memory_format=torch.contiguous_format)
            matrix = matrix.dequantize(self.dtype)
            return matrix.T.contiguous() if self.transposed else matrix.view(self.shape) if self.stacked else matrix

    def freeze(self, matrix: Matrix) -> None:
        """Take a private copy of codes, or of floats that lie as the layer has them."""
        self.own(FrozenWeight(matrix.T if self.transposed and isinstance(matrix, Tensor) else matrix))

    def own(self, owner: FrozenWeight) -> None:
        self.matrix, self.owner, self.frozen = values_of(owner), owner, True

    def drop_packs(self) -> None:
        """After a move to shared memory, since a pack may point to where the values lay."""
        if self.owner:
            self.own(FrozenWeight._owning(_each(self.matrix, Tensor.detach)))

    def thaw(self) -> None:
        if self.frozen:
            with torch.inference_mode(False):
                matrix = self.floats() if isinstance(self.matrix, Tensor) else _each(self.matrix, Tensor.clone)
            self.matrix, self.owner, self.frozen = matrix, None, False

    def holding(self, matrix: Matrix, dtype: torch.dtype) -> "Values":
        """New values that take the place of these, and are frozen if these are."""
        new = Values(matrix, dtype, self.transposed, rounded=self.rounded, stacked=self.stacked)
        if self.frozen:
            new.freeze(matrix)
        return new

    def tensors(self) -> dict[str, Tensor]:
        matrix = self.matrix
        return {"dense": matrix} if isinstance(matrix, Tensor) else {"codes": matrix.codes, "scales": matrix.scales}

    def is_shared(self) -> bool:
        """Whether another process may be reading the same memory."""
        return all(each.is_cpu and each.is_shared() for each in self.tensors().values())

    def fits(self, matrix: Matrix) -> bool:
        """Whether `matrix`, of the same shape, can be copied into the memory that is here."""
        if isinstance(self.matrix, Tensor) or isinstance(matrix, Tensor):
            return isinstance(self.matrix, Tensor) and isinstance(matrix, Tensor)
        return (self.matrix.bits, self.matrix.group_size) == (matrix.bits, matrix.group_size)

    def require_writable(self) -> None:
        if self.frozen and self.owner is None:
            raise RuntimeError(
                "compiled code cannot write to a frozen weight, and nothing can write to its codes or scales. Nothing "
                "was changed. Write to the layer's weight outside compiled code, or call load_state_dict."
            )
        if self.frozen and self.is_shared():
            raise RuntimeError(
                "a frozen weight in shared memory cannot change, since other processes would keep their packs of it. "
                "Nothing was changed. Write before share_memory(), or kernelize without freeze=True."
            )

    def require_room(self, matrix: Matrix) -> None:
        self.require_writable()
        if not self.fits(matrix) and self.is_shared():
            raise RuntimeError(
                "this would change how a quantized weight in shared memory is stored, and other processes would not "
                "see it. Nothing was changed. Write before share_memory(), or load weights with load_state_dict."
            )

    def overwrite(self, matrix: Matrix) -> None:
        """Take a copy of `matrix`, in place if it fits and these are not frozen."""
        self.require_room(matrix)
        new = Values(matrix, self.dtype, self.transposed)
        if self.frozen:
            self.freeze(new.converted(lambda tensor: tensor.to(self.matrix.device)).matrix)
        elif self.fits(matrix):
            with torch.inference_mode():  # which may write to any tensor
                for name, tensor in self.tensors().items():
                    tensor.copy_(new.tensors()[name])
        else:
            self.matrix = new.converted(lambda tensor: tensor.to(self.matrix.device, copy=True)).matrix

    def keep_floats(self, floats: Tensor) -> None:
        """Give up the codes. Rounding again would lose any change below half a step, as most of an adapter's are."""
        self.require_room(floats)
        if not isinstance(self.matrix, Tensor):
            warn_of_floats()
        if self.frozen:
            self.freeze(floats)
        else:
            self.matrix = floats

    def open_to_learn(self) -> None:
        if not isinstance(self.matrix, Tensor):
            self.keep_floats(self.floats())
        elif self.frozen:
            self.require_writable()
            warnings.warn(
                "a frozen weight is to learn, so from here on it is not frozen, and kernels that pack it do not run. "
                "kernelize(model, freeze=True) freezes it again.",
                stacklevel=1,
            )
        self.thaw()

    def converted(self, fn: Callable[[Tensor], Tensor]) -> "Values":
        """As `Module.to` and its kin would leave them: codes and scales follow a move, and ignore a cast.

        These very values if nothing changes, so that views of them stay views.
        """
        was_shared, new = self.is_shared(), self._converted(fn)
        memories = [[each.untyped_storage() for each in values.tensors().values()] for values in (self, new)]
        same_memory = all(map(is_, *memories))
        if same_memory and was_shared != self.is_shared():
            self.drop_packs()
        if same_memory and new.dtype == self.dtype:
            return self
        if self.frozen:
            new.own(FrozenWeight._owning(_each(new.matrix, Tensor.detach)))
        return new

    def _converted(self, fn: Callable[[Tensor], Tensor]) -> "Values":
        matrix = self.matrix
        with torch.inference_mode(False), torch.no_grad():
            dtype = fn(torch.empty(0, dtype=self.dtype, device=matrix.device)).dtype
            if isinstance(matrix, Tensor):
                return Values(fn(matrix).to(dtype).contiguous(), dtype, self.transposed, rounded=self.rounded)
            codes = fn(matrix.codes)
            if codes.dtype == torch.uint8:
                scales = fn(matrix.scales.view(torch.int16)).view(torch.bfloat16)
            else:  # `Module.type` casts integers too
                codes, scales = matrix.codes.to(codes.device), matrix.scales.to(codes.device)
        return Values(replace(matrix, codes=codes, scales=scales), dtype, self.transposed, stacked=self.stacked)


def _each(matrix: Matrix, fn: Callable[[Tensor], Tensor]) -> Matrix:
    if isinstance(matrix, Tensor):
        return fn(matrix)
    return replace(matrix, codes=fn(matrix.codes), scales=fn(matrix.scales))


def warn_of_floats() -> None:
    # At this line and not the caller's, so that a loop over a model's layers shows it once.
    warnings.warn(
        "a quantized weight was written to, or is to learn, so from here on it is float, and larger. "
        "kernelize(model, quantize=...) rounds it again.",
        stacklevel=1,
    )
