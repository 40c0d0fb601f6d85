"""Shape checks that several contracts share. Dynamo traces them, so they stay plain."""

from .._errors import bad_argument
from .parameters import Matrix, Shaped


def last_dimension(name: str, tensor: Shaped) -> int:
    if not tensor.shape:
        raise bad_argument(name, "a scalar tensor", "at least one dimension")
    return tensor.shape[-1]


def check_rank(name: str, tensor: Matrix, *dimensions: str) -> None:
    if len(tensor.shape) != len(dimensions):
        raise bad_argument(name, f"shape {list(tensor.shape)}", f"[{', '.join(dimensions)}]")


def check_shape(name: str, tensor: Shaped | None, shape: tuple[int, ...], because: str) -> None:
    if tensor is not None and tuple(tensor.shape) != tuple(shape):
        raise bad_argument(name, f"shape {list(tensor.shape)}", f"{list(shape)}, {because}")


def check_broadcasts(name: str, tensor: Shaped | None, shape: tuple[int, ...]) -> None:
    if tensor is None:
        return
    fits = len(tensor.shape) <= len(shape)
    for back in range(1, len(tensor.shape) + 1):
        fits = fits and (tensor.shape[-back] == 1 or tensor.shape[-back] == shape[-back])
    if not fits:
        raise bad_argument(name, f"shape {list(tensor.shape)}", f"one that broadcasts to {list(shape)}")


def check_eps(eps: float) -> None:
    if not eps >= 0:
        raise bad_argument("eps", eps, "a number that is not negative")
