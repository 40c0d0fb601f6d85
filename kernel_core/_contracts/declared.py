"""The samples and tolerance of an outsider's op, from the forms in which people write them."""

import inspect
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any

import torch

from .._errors import bad_argument, kind_of
from .inputs import Inputs, Samples
from .parameters import Parameter
from .tolerance import ROUNDING, Tolerance


def declared_tolerance(given: object) -> Mapping[torch.dtype, Tolerance]:
    if given is None:
        return ROUNDING
    if isinstance(given, Mapping) and all(isinstance(key, torch.dtype) for key in given):
        return ROUNDING | {dtype: _tolerance(each) for dtype, each in given.items()}
    return dict.fromkeys(ROUNDING, _tolerance(given))


def _tolerance(given: Any) -> Tolerance:
    if isinstance(given, Mapping) and given.keys() == {"rtol", "atol"}:
        given = given["rtol"], given["atol"]
    pair = (given, given) if isinstance(given, (int, float)) else given
    if not isinstance(pair, (tuple, list)) or len(pair) != 2 or not all(_is_bound(each) for each in pair):
        raise bad_argument("tolerance", f"{given!r:.60}", "(rtol, atol), or a dict of them by dtype", of="define_op")
    return Tolerance(*pair)


def _is_bound(value: object) -> bool:
    return isinstance(value, (int, float)) and value >= 0


def declared_samples(given: Any, parameters: tuple[Parameter, ...]) -> Samples:
    if given is not None and not callable(given):
        if not isinstance(given, Iterable) or isinstance(given, (str, torch.Tensor)):
            raise bad_argument("samples", kind_of(given), "a list of argument tuples, or a function", of="define_op")
        given = given if isinstance(given, Mapping) else list(given)
    return _DeclaredSamples(given, [parameter.name for parameter in parameters])


class _OwnGenerator(torch.overrides.TorchFunctionMode):
    """Gives this thread's draws on the CPU a seeded generator. The global one may be in use by another thread."""

    _DRAWS = frozenset({
        "bernoulli", "bernoulli_", "cauchy_", "exponential_", "geometric_", "kaiming_uniform_", "log_normal_",
        "multinomial", "normal", "normal_", "poisson", "rand", "rand_like", "randint", "randint_like", "randn",
        "randn_like", "random_", "randperm", "uniform_",
    })  # fmt: skip

    def __init__(self) -> None:
        self._generator = torch.Generator().manual_seed(0)

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if getattr(func, "__name__", None) in self._DRAWS and kwargs.get("generator") is None:
            given = (each.device for each in (*args, *kwargs.values()) if isinstance(each, torch.Tensor))
            if torch.device(kwargs.get("device") or next(given, torch.get_default_device())).type == "cpu":
                kwargs = kwargs | {"generator": self._generator}
        return func(*args, **kwargs)


class _DeclaredSamples(Mapping[str, Callable[[Inputs], dict[str, Any]]]):
    """Made when they are asked for, so that defining an op allocates nothing."""

    def __init__(self, given: Any, names: list[str]) -> None:
        self._given, self._names = given, names

    def _takes_dtype(self) -> bool:
        return callable(self._given) and bool(inspect.signature(self._given).parameters)

    def _made(self, dtype: torch.dtype) -> Mapping[str, Any]:
        with _OwnGenerator():
            made = self._given or []
            if callable(made):
                made = made(dtype) if self._takes_dtype() else made()
            return made if isinstance(made, Mapping) else {f"sample {n}": each for n, each in enumerate(made, 1)}

    def __getitem__(self, name: str) -> Callable[[Inputs], dict[str, Any]]:
        def build(t: Inputs) -> dict[str, Any]:
            sample = self._made(t.dtype)[name]
            if not isinstance(sample, Mapping):
                values = sample if isinstance(sample, (tuple, list)) else (sample,)
                sample = dict(zip(self._names[: len(values)], values, strict=True))
            return {key: _copied(value, None if self._takes_dtype() else t.dtype) for key, value in sample.items()}

        if name not in self._made(torch.float32):
            raise KeyError(name)
        return build

    def __iter__(self) -> Iterator[str]:
        return iter(self._made(torch.float32))

    def __len__(self) -> int:
        return len(self._made(torch.float32))


def _copied(value: Any, dtype: torch.dtype | None) -> Any:
    """A copy with the same strides, since a kernel under test may write to it; floating ones in `dtype`."""
    if isinstance(value, (list, tuple)):
        return [_copied(item, dtype) for item in value]
    if not isinstance(value, torch.Tensor):
        return value
    whole = torch.empty(0, dtype=value.dtype, device=value.device).set_(value.untyped_storage())
    copy = whole.to(dtype if dtype and value.is_floating_point() else value.dtype, copy=True)
    return copy.as_strided(value.shape, value.stride(), value.storage_offset())
