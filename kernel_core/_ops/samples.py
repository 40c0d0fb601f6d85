"""An op's sample inputs: their seeded maker, and the forms in which people write them."""

import inspect
from collections.abc import Callable, Iterable, Iterator, Mapping
from functools import partial
from typing import Any

import torch

from .._errors import bad_argument, kind_of
from .._quantized import quantize
from .._torch import DRAWING
from .arguments import Arguments, map_tensors
from .parameters import Parameter

# Below, at and above the widths of vector registers and of the tiles built from them.
EDGES = (1, 2, 3, 7, 8, 9, 15, 16, 17, 31, 32, 33, 63, 64, 65, 127, 128, 129, 255, 257)


class Inputs:
    """Makes seeded CPU tensors for one sample, in one floating dtype, leaving torch's random state alone."""

    def __init__(self, dtype: torch.dtype, seed: int = 0) -> None:
        self.dtype = dtype
        self._generator = torch.Generator().manual_seed(seed)

    def __call__(
        self, *shape: int, scale: float = 1.0, mean: float = 0.0, dtype: torch.dtype | None = None
    ) -> torch.Tensor:
        """Normally distributed values."""
        wide = torch.float64 if self.dtype == torch.float64 else torch.float32
        values = torch.randn(shape, generator=self._generator, dtype=wide, device="cpu")
        return (values * scale + mean).to(dtype or self.dtype)

    def integers(self, low: int, high: int, *shape: int, dtype: torch.dtype = torch.int64) -> torch.Tensor:
        """Uniform values from `low` up to, and not including, `high`."""
        return torch.randint(low, high, shape, generator=self._generator, dtype=dtype, device="cpu")

    def int8(self, *shape: int) -> torch.Tensor:
        return self.integers(-128, 128, *shape, dtype=torch.int8)

    def mask(self, *shape: int) -> torch.Tensor:
        """Three quarters True."""
        return self.integers(0, 4, *shape) > 0

    def values(self, *values: float) -> torch.Tensor:
        return torch.tensor(values, dtype=self.dtype, device="cpu")

    @property
    def other(self) -> torch.dtype:
        """Another floating dtype, for weights and tables."""
        return torch.bfloat16 if self.dtype == torch.float32 else torch.float32


def having(tensor: torch.Tensor, value: float, *places: Any) -> torch.Tensor:
    """The tensor, with `value` written at each of the indices."""
    for place in places:
        tensor[place] = value
    return tensor


def sized(label: str, build: Callable[[Inputs, int], Arguments], sizes: tuple[int, ...] = EDGES) -> "Samples":
    """One sample for each size."""
    return {f"{label} {size}": partial(lambda size, t: build(t, size), size) for size in sizes}


def changed(samples: "Samples", change: Callable[[Inputs, Arguments], Arguments], label: str = "") -> "Samples":
    """The samples, each with the arguments that `change` gives for it."""

    def build(original: Callable[[Inputs], Arguments], t: Inputs) -> Arguments:
        return (given := original(t)) | change(t, given)

    return {label + name: partial(build, each) for name, each in samples.items()}


def quantized(dense: "Samples", weights: list[str], bits: int, group: int, rounded: bool, note: str = "") -> "Samples":
    label = f"int{bits}" + f" groups of {group}" * (group != 32) + " rounded input" * rounded + f"{note}, "

    def change(t: Inputs, given: Arguments) -> Arguments:
        return {name: quantize(given[name], bits, group) for name in weights} | {"quantize_input": rounded}

    return changed(dense, change, label)


Samples = Mapping[str, Callable[[Inputs], Arguments]]


def declared_samples(given: Any, parameters: tuple[Parameter, ...]) -> Samples:
    if given is not None and not callable(given):
        if not isinstance(given, Iterable) or isinstance(given, (str, torch.Tensor)):
            raise bad_argument("samples", kind_of(given), "a list of argument tuples, or a function", of="define_op")
        given = given if isinstance(given, Mapping) else list(given)
    return _DeclaredSamples(given, [parameter.name for parameter in parameters])


class _OwnGenerator(torch.overrides.TorchFunctionMode):
    """Gives this thread's draws on the CPU a seeded generator. The global one may be in use by another thread."""

    def __init__(self) -> None:
        self._generator = torch.Generator().manual_seed(0)

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if DRAWING.search(getattr(func, "__name__", "")) and kwargs.get("generator") is None:
            given = (each.device for each in (*args, *kwargs.values()) if isinstance(each, torch.Tensor))
            if torch.device(kwargs.get("device") or next(given, torch.get_default_device())).type == "cpu":
                kwargs = kwargs | {"generator": self._generator}
        return func(*args, **kwargs)


class _DeclaredSamples(Mapping[str, Callable[[Inputs], Arguments]]):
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

    def __getitem__(self, name: str) -> Callable[[Inputs], Arguments]:
        def build(t: Inputs) -> Arguments:
            sample = self._made(t.dtype)[name]
            drawn, sample = callable(sample), sample(t) if callable(sample) else sample
            if not isinstance(sample, Mapping):
                values = sample if isinstance(sample, (tuple, list)) else (sample,)
                sample = dict(zip(self._names[: len(values)], values, strict=True))
            dtype = None if self._takes_dtype() else t.dtype
            return dict(sample) if drawn else map_tensors(sample, lambda _, each: _copied(each, dtype), packed=False)

        if name not in self._made(torch.float32):
            raise KeyError(name)
        return build

    def __iter__(self) -> Iterator[str]:
        return iter(self._made(torch.float32))

    def __len__(self) -> int:
        return len(self._made(torch.float32))


def _copied(value: torch.Tensor, dtype: torch.dtype | None) -> torch.Tensor:
    """A copy with the same strides, since a kernel under test may write to it; floating ones in `dtype`."""
    whole = torch.empty(0, dtype=value.dtype, device=value.device).set_(value.untyped_storage())
    copy = whole.to(dtype if dtype and value.is_floating_point() else value.dtype, copy=True)
    return copy.as_strided(value.shape, value.stride(), value.storage_offset())
