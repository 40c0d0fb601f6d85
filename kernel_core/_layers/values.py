"""The storage behind a quantized layer's weight, which all views of it share."""

import warnings
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from operator import is_

import torch
from torch import Tensor

from .._quantized import QuantizedWeight

Matrix = Tensor | QuantizedWeight


@dataclass(eq=False)
class Values:
    """Codes, or a contiguous float tensor once a write has needed one.

    `transposed` says that the layer holds its weight as (inputs, outputs). Codes are never so, and floats always lie
    as the layer has them.
    """

    matrix: Matrix
    dtype: torch.dtype
    transposed: bool
    # Of a weight that is being loaded from shards: the tensors that have come so far, by the suffix of their key.
    arriving: dict[str, Tensor] = field(default_factory=dict)

    @property
    def shape(self) -> torch.Size:
        if isinstance(self.matrix, Tensor):
            return self.matrix.shape
        return torch.Size(self.matrix.shape[:: -1 if self.transposed else 1])

    def floats(self) -> Tensor:
        """The float tensor itself, or a new one of what the codes stand for."""
        if isinstance(self.matrix, Tensor):
            return self.matrix
        with torch.inference_mode(False):  # it may come to stay
            matrix = self.matrix.dequantize(self.dtype)
            return matrix.T.contiguous() if self.transposed else matrix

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

    def require_room(self, matrix: Matrix) -> None:
        if not self.fits(matrix) and self.is_shared():
            raise RuntimeError(
                "this would change how a quantized weight in shared memory is stored, and other processes would not "
                "see it. Nothing was changed. Write before share_memory(), or load weights with load_state_dict."
            )

    def overwrite(self, matrix: Matrix) -> None:
        """Take a copy of `matrix`, in place if it fits."""
        self.require_room(matrix)
        new = Values(matrix, self.dtype, self.transposed)
        if self.fits(matrix):
            with torch.inference_mode():  # which may write to any tensor
                for name, tensor in self.tensors().items():
                    tensor.copy_(new.tensors()[name])
        else:
            self.matrix = new.converted(lambda tensor: tensor.to(self.matrix.device, copy=True)).matrix

    def keep_floats(self, floats: Tensor) -> None:
        """Give up the codes. Rounding again would lose any change below half a step, as most of an adapter's are."""
        self.require_room(floats)
        warn_of_floats()
        self.matrix = floats

    def converted(self, fn: Callable[[Tensor], Tensor]) -> "Values":
        """As `Module.to` and its kin would leave them: codes and scales follow a move, and ignore a cast.

        These very values if nothing changes, so that views of them stay views.
        """
        new = self._converted(fn)
        memories = [[each.untyped_storage() for each in values.tensors().values()] for values in (self, new)]
        return self if new.dtype == self.dtype and all(map(is_, *memories)) else new

    def _converted(self, fn: Callable[[Tensor], Tensor]) -> "Values":
        matrix = self.matrix
        with torch.inference_mode(False), torch.no_grad():
            dtype = fn(torch.empty(0, dtype=self.dtype, device=matrix.device)).dtype
            if isinstance(matrix, Tensor):
                return Values(fn(matrix).to(dtype).contiguous(), dtype, self.transposed)
            codes = fn(matrix.codes)
            if codes.dtype == torch.uint8:
                scales = fn(matrix.scales.view(torch.int16)).view(torch.bfloat16)
            else:  # `Module.type` casts integers too
                codes, scales = matrix.codes.to(codes.device), matrix.scales.to(codes.device)
        return Values(replace(matrix, codes=codes, scales=scales), dtype, self.transposed)


def warn_of_floats() -> None:
    # At this line and not the caller's, so that a loop over a model's layers shows it once.
    warnings.warn(
        "a quantized weight was written to, or is to learn, so from here on it is float, and larger. "
        "kernelize(model, quantize=...) rounds it again.",
        stacklevel=1,
    )
