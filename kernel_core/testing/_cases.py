"""From an op's samples and a kernel's declared limits to the cases that the kernel is given."""

import re
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from itertools import count

import torch

from .._frozen import freeze
from .._measure.memory import spread
from .._measure.oracle import Truth
from .._ops.arguments import Arguments, map_tensors, tensors
from .._ops.op import Op
from .._ops.samples import Inputs, declared_samples
from .._plugins.records import Kernel
from .._plugins.registration import Registered
from .._specs import dtype_name
from ._combinations import combinations_in, space_of_samples
from ._history import is_valid
from ._spaces import SPACES

DTYPES = (torch.float32, torch.bfloat16, torch.float16, torch.float64)
_SMALL = 10_000  # elements in all of a sample's tensors
_THOROUGH_EVERY = 6  # of a built-in op's samples; its combinations all are
_SPREAD = ", with gaps"


@dataclass(frozen=True)
class Case:
    name: str
    arguments: Arguments  # on the CPU, bound and checked; kernels get copies
    truth: Truth
    with_gradients: bool
    thorough: bool  # it also runs after other calls, and with only some inputs requiring gradients
    turn: int | None  # which of the sets of such inputs it takes; None for all
    strided: tuple[bool, ...] = (False, True)  # the layouts of the incoming gradient


@dataclass(frozen=True)
class Recipe:
    """How a sample is made, and the kernels that get it."""

    op: Op
    name: str
    make: Callable[[Inputs], Arguments]
    kernels: Sequence[Registered]
    declared: bool  # by a plugin, whose few samples may all be contiguous
    thorough: bool = True
    turn: int | None = None
    combined: bool = False
    spare: bool = False  # only for kernels that have declined another combination


def recipes(op: Op, kernels: Sequence[Registered], *, quick: bool, combinations: bool = False) -> list[Recipe]:
    """The op's samples and combinations for all the kernels, then the samples that kernels declare for themselves."""
    names, declared = _quick_names(op) if quick else list(op.samples), op.body is not None
    found = [Recipe(op, name, op.samples[name], kernels, declared) for name in names]
    if not declared:
        turns = count()
        found = [
            replace(each, thorough=False) if n % _THOROUGH_EVERY else replace(each, turn=next(turns))
            for n, each in enumerate(found)
        ]
    if combinations and (space := space_of_samples(op) if declared else SPACES.get(op.name)):
        for turn, (name, make, spare) in enumerate(combinations_in(space, gaps=not declared)):
            if not declared or is_valid(op, op.bind((), make(Inputs(torch.float32)))):
                found.append(Recipe(op, name, make, kernels, False, True, turn, True, spare))
    for given in {id(each.kernel.samples): each.kernel.samples for each in kernels}.values():
        owners = [each for each in kernels if each.kernel.samples is given]
        own = declared_samples(given, op.parameters)
        found += [Recipe(op, f"its own {name}", make, owners, True) for name, make in own.items()]
    return found


def _built(op: Op, make: Callable[[Inputs], Arguments], dtype: torch.dtype) -> Arguments:
    given = op.checked(op.bind((), make(Inputs(dtype))))
    return map_tensors(given, lambda _, tensor: tensor.detach().cpu(), packed=True)


def _elements(arguments: Arguments) -> int:
    return sum(tensor.numel() for _, tensor in tensors(arguments, packed=True))


def _quick_names(op: Op) -> list[str]:
    """The small samples, and of each series of sizes the first, a middle one and the last."""
    sizes = {name: _elements(_built(op, make, torch.float32)) for name, make in op.samples.items()}
    series: dict[str, list[str]] = {}
    for name, size in sizes.items():
        if size <= max(_SMALL, min(sizes.values())):
            series.setdefault(name if op.body else re.sub(r" \d+$", "", name), []).append(name)
    return [name for names in series.values() for name in dict.fromkeys([names[0], names[len(names) // 2], names[-1]])]


def case_name(sample: str, dtype: torch.dtype) -> str:
    return f"{dtype_name(dtype)}: {sample}"


def is_case_of(case: str, sample: str, dtype: torch.dtype) -> bool:
    return case_name(sample, dtype) in (case, case.removesuffix(_SPREAD))


class Sample:
    """One sample in one dtype, which each kernel gets in the forms that its limits allow."""

    def __init__(self, recipe: Recipe, dtype: torch.dtype, *, quick: bool) -> None:
        self._op, self._dtype, self._name = recipe.op, dtype, case_name(recipe.name, dtype)
        self._arguments = _built(recipe.op, recipe.make, dtype)
        self._truths: dict[object, Truth] = {}
        small = not quick and not recipe.combined and _elements(self._arguments) <= _SMALL
        self._also_spread, self._thorough = recipe.declared or small, recipe.thorough
        self._turn = None if recipe.turn is None else recipe.turn + 3 * DTYPES.index(dtype)
        self._strided = ((self._turn or 0) % 3 == 1,) if recipe.combined else (False, True)

    def cases(self, registered: Registered) -> Iterator[Case]:
        """None if the kernel's declared dtypes rule the sample out."""
        kernel = registered.kernel
        if (truth := self._truth(registered)) is None:
            return
        prepared = [name for name in kernel.prepare or () if truth.arguments[name] is not None]
        given = truth.arguments | {name: freeze(truth.arguments[name]) for name in prepared}
        fitted = map_tensors(given, lambda _, tensor: _within_limits(tensor, kernel), packed=False)
        with_gradients = kernel.differentiable or kernel.gradient is not None
        yield Case(self._name, fitted, truth, with_gradients, self._thorough, self._turn, self._strided)
        if self._also_spread and kernel.contiguous is not True and not _shares_written_memory(self._op, given):
            apart = map_tensors(given, lambda _, each: spread(each, last=not kernel.contiguous), packed=False)
            yield Case(self._name + _SPREAD, apart, truth, with_gradients and self._op.body is not None, False, None)

    def _truth(self, registered: Registered) -> Truth | None:
        """For the sample without the arguments that the kernel leaves out, and with weights in dtypes that it takes."""
        arguments = self._arguments | {each.name: each.default for each in registered.left_out}
        leading, first = next((each for each in tensors(arguments) if each[1].is_floating_point()), ("", None))
        taken = _allowed_dtypes(registered.kernel, leading)
        if first is not None and taken is not None and first.dtype not in taken:
            return None

        def cast(name: str, tensor: torch.Tensor) -> torch.Tensor:
            allowed = _allowed_dtypes(registered.kernel, name)
            if name == leading or allowed is None or tensor.dtype in allowed:
                return tensor
            alike = [each for each in allowed if each.is_floating_point and tensor.is_floating_point()]
            return tensor.to(self._dtype if self._dtype in alike else alike[0]) if alike else tensor

        arguments = map_tensors(arguments, cast, packed=False)
        key = tuple(each.name for each in registered.left_out), tuple(each.dtype for _, each in tensors(arguments))
        return self._truths.setdefault(key, Truth(self._op, arguments))


def _allowed_dtypes(kernel: Kernel, name: str) -> Collection[torch.dtype] | None:
    return kernel.dtypes.get(name) if isinstance(kernel.dtypes, Mapping) else kernel.dtypes


def _within_limits(tensor: torch.Tensor, kernel: Kernel) -> torch.Tensor:
    if kernel.contiguous == "last" and tensor.ndim and tensor.stride(-1) != 1:
        tensor = spread(tensor, last=False)
    elif kernel.contiguous is True:
        tensor = tensor.contiguous()
    misaligned = kernel.alignment and tensor.storage_offset() * tensor.itemsize % kernel.alignment
    return tensor.clone(memory_format=torch.contiguous_format) if misaligned else tensor


def _shares_written_memory(op: Op, arguments: Arguments) -> bool:
    """Then moving the tensors apart would change the result."""
    addresses = [(name, tensor.untyped_storage().data_ptr()) for name, tensor in tensors(arguments)]
    return any(name in op.mutates and sum(at == other for _, other in addresses) > 1 for name, at in addresses)
