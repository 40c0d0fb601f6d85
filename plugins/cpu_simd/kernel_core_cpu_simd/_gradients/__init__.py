"""Each op's two passes, made of the native functions of one variant."""

from . import attention, products, rows
from .natives import Passes

GRADIENTS: dict[str, Passes] = {**attention.GRADIENTS, **products.GRADIENTS, **rows.GRADIENTS}
