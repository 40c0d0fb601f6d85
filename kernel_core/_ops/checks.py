"""Shape checks that several ops share. They read only `shape`: a cache miss has specs, and Dynamo traces tensors."""

from .._errors import ArgumentError, bad_argument
from .._specs import dtype_name
from .arguments import Arguments


def last_dimension(given: Arguments, name: str) -> int:
    shape: tuple[int, ...] = given[name].shape
    if not shape:
        raise bad_argument(name, "a scalar tensor", "at least one dimension")
    return shape[-1]


def check_rank(given: Arguments, name: str, *dimensions: str) -> None:
    if len(given[name].shape) != len(dimensions):
        raise bad_shape(given, name, f"[{', '.join(dimensions)}]")


def check_shape(given: Arguments, name: str, shape: tuple[int, ...], because: str) -> None:
    """An argument that is None, or that the op lacks, passes."""
    tensor = given.get(name)
    if tensor is not None and tuple(tensor.shape) != tuple(shape):
        raise bad_shape(given, name, f"{list(shape)}, {because}")


def check_broadcasts(given: Arguments, name: str, shape: tuple[int, ...]) -> None:
    if given[name] is None:
        return
    own = given[name].shape
    fits = len(own) <= len(shape)
    for back in range(1, len(own) + 1):
        fits = fits and (own[-back] == 1 or own[-back] == shape[-back])
    if not fits:
        raise bad_shape(given, name, f"one that broadcasts to {list(shape)}")


def check_dtype(given: Arguments, name: str, like: str) -> None:
    if given[name].dtype != given[like].dtype:
        raise bad_argument(name, dtype_name(given[name].dtype), f"{dtype_name(given[like].dtype)}, the dtype of {like}")


def check_eps(given: Arguments) -> None:
    if not given["eps"] >= 0:
        raise bad_argument("eps", given["eps"], "a number that is not negative")


def check_window(given: Arguments) -> None:
    if given["window"] is not None and given["window"] < 1:
        raise bad_argument("window", given["window"], "at least 1, or None")


def bad_shape(given: Arguments, name: str, expected: str) -> ArgumentError:
    return bad_argument(name, f"shape {list(given[name].shape)}", expected)
