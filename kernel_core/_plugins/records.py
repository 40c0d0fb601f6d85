"""What a plugin hands to the core: its backend and its kernels."""

import re
from collections.abc import Callable, Collection, Mapping
from dataclasses import KW_ONLY, dataclass, field
from functools import partial
from typing import Any, Literal

import torch

from .._errors import as_list, bad_argument, kind_of
from .._specs import MAX_ALIGNMENT, Device, feature_names, is_capability, require
from ..stored import public
from .call import Call

PLUGIN_API_VERSION = 2

# Names with a meaning of their own wherever a backend is named.
RESERVED = SCOPE, REFERENCE, CPU, PARTS = "scope", "reference", "cpu", "parts"

Answer = bool | str | None
Capability = tuple[int, int]


def canonical(name: str) -> str:
    """A backend's name, or a kernel's id, in the form in which names are compared."""
    return name.strip().lower().replace("-", "_")


def backend_of(name: str) -> str:
    """The backend in a kernel's id, or in its own name."""
    return name.partition("/")[0]


def id_of(backend: str, name: str | None) -> str:
    """Without a name, the whole backend's."""
    return backend if name is None or backend == PARTS else f"{backend}/{name}"


def _is_priority(given: object) -> bool:
    """NaN would make the order depend on the order of installation."""
    return isinstance(given, (int, float)) and given == given


def _is_device_type(given: object) -> bool:
    return isinstance(given, str) and given.isidentifier() and given.islower()


@public
@dataclass(frozen=True)
class Backend:
    """A family of kernels for one type of device, or for `"any"`.

    `unavailable` is why it cannot run here, or a function that says so (or returns None) when first needed.
    `describe_device` gives `call.device` for a torch device. `assume_device` gives it for the architecture in
    `explain(assume="name:arch")`, and raises `ValueError` for one it does not know. `api_version` is the least
    `PLUGIN_API_VERSION` that the plugin works with. `version` defaults to that of the plugin's distribution.
    """

    name: str
    device_type: str
    _: KW_ONLY
    vendor: str | None = None
    priority: int = 50
    reference: bool = False
    unavailable: str | Callable[[], str | None] | None = None
    describe_device: Callable[[torch.device], Device] | None = None
    assume_device: Callable[[str], Device] | None = None
    api_version: int = 1
    version: str | None = None

    def __post_init__(self) -> None:
        named = isinstance(self.name, str) and re.fullmatch(r"[A-Za-z][\w.-]*", self.name) is not None
        require(self, "name", named, "a letter, then letters, digits, '_', '-' or '.'")
        require(self, "name", canonical(self.name) not in RESERVED, "a name that is not reserved")
        typed = _is_device_type(self.device_type)
        require(self, "device_type", typed, "a torch device type such as 'cpu' or 'cuda', or 'any'")
        require(self, "priority", _is_priority(self.priority), "a number")
        for text in ("vendor", "version"):
            require(self, text, isinstance(getattr(self, text), str | None), "a string, or None")
        require(self, "api_version", isinstance(self.api_version, int), "an integer")
        late = callable(self.unavailable)
        require(self, "unavailable", late or isinstance(self.unavailable, str | None), "a reason, or a function")
        for hook in ("describe_device", "assume_device"):
            require(self, hook, getattr(self, hook) is None or callable(getattr(self, hook)), "a function")


@public
@dataclass(frozen=True)
class Gradient:
    """A kernel's two passes, for calls that need a gradient.

    `forward` takes what the kernel's function does, and returns `(result, tuple of tensors to save)`.
    `backward(grads, saved, needs)` gets a gradient for each output, and returns a dict with one for each name in
    `needs`. It may also take, by name, arguments of the op that are not tensors, and those that the kernel prepares.
    """

    forward: Callable[..., Any]
    backward: Callable[..., Mapping[str, Any]]

    def __post_init__(self) -> None:
        for name in ("forward", "backward"):
            require(self, name, callable(getattr(self, name)), "a function")


@public
@dataclass(frozen=True)
class Kernel:
    """One implementation of an op, with its limits as data.

    `fn` takes torch tensors under the op's parameter names; it declines calls that set a parameter it leaves out.
    `dtypes` covers every floating tensor, or is a dict by argument. `contiguous` (True, or "last" for the last
    dimension) and `alignment` (bytes) cover every tensor. The device must have all `features`, and a `capability`
    within the inclusive range (lowest, highest), either of which may be None. `accepts` answers like the
    `accepts_inputs` hook. `note` is shown by `explain`. `samples` are further inputs for the conformance suite, in the
    forms that `define_op` takes, for a kernel whose limits few of the op's own samples meet.

    `prepare` has a function for each weight that `fn` takes packed; each runs once for a frozen weight, and other
    weights are declined. `gradient` serves the calls that need one; `differentiable` says that `fn` itself can.
    `wraps_torch` says that it runs torch's own kernel, so a model that calls that kernel itself gains nothing from it.
    """

    op: str
    fn: Callable[..., Any]
    _: KW_ONLY
    name: str | None = None
    priority: int = 0
    dtypes: Collection[torch.dtype] | Mapping[str, Collection[torch.dtype]] | None = None
    contiguous: bool | Literal["last"] = False
    alignment: int | None = None
    features: Collection[str] = ()
    capability: tuple[Capability | None, Capability | None] | None = None
    device_type: str | None = None
    differentiable: bool = False
    gradient: Gradient | None = None
    prepare: Mapping[str, Callable[[Any], Any]] | None = None
    wraps_torch: bool = False
    accepts: Callable[[Call], Answer] | None = None
    note: str | None = None
    samples: Collection[Any] | Callable[..., Any] | None = field(default=None, compare=False, repr=False)
    backend: str | None = field(default=None, init=False, compare=False)  # set on the copy that is registered

    def __post_init__(self) -> None:
        op = getattr(self.op, "op_name", None) or getattr(self.op, "name", self.op)
        name = self.name
        if name is None:
            name = getattr(getattr(self.fn, "func", self.fn), "__name__", type(self.fn).__name__).strip("<>")
        features = feature_names(self.features, "Kernel")
        self.__dict__.update(op=op, name=name, features=features, dtypes=_dtypes(self.dtypes))
        require(self, "op", isinstance(op, str), "an op's name")
        require(self, "fn", callable(self.fn), "a function")
        require(self, "name", isinstance(name, str) and bool(re.fullmatch("[^/,=]+", name)), "a name without / , or =")
        require(self, "priority", _is_priority(self.priority), "a number")
        require(self, "contiguous", self.contiguous in (True, False, "last"), "True, False or 'last'")
        aligned = self.alignment is None or self.alignment in [1 << bit for bit in range(MAX_ALIGNMENT.bit_length())]
        require(self, "alignment", aligned, f"a power of two up to {MAX_ALIGNMENT}")
        typed = self.device_type is None or _is_device_type(self.device_type)
        require(self, "device_type", typed, "a torch device type such as 'cpu' or 'cuda', or None")
        require(self, "capability", _is_range(self.capability), "(lowest, highest), each (major, minor) or None")
        require(self, "accepts", self.accepts is None or callable(self.accepts), "a function of the call")
        require(self, "gradient", isinstance(self.gradient, Gradient | None), "Gradient(forward, backward), or None")
        packs = isinstance(self.prepare, Mapping) and all(map(callable, self.prepare.values()))
        require(self, "prepare", self.prepare is None or packs, "a dict from arguments' names to functions")
        self.__dict__["prepare"] = dict(self.prepare) if self.prepare else None
        listed = isinstance(self.samples, list | tuple | Mapping | None)
        require(self, "samples", listed or callable(self.samples), "a list of argument tuples, or a function")

    @property
    def id(self) -> str:
        """ "backend/name", good wherever a backend's name is."""
        return id_of(self.backend or SCOPE, self.name)

    def _functions(self) -> list[Callable[..., Any]]:
        passes = (self.gradient.forward, self.gradient.backward) if self.gradient else ()
        return [self.fn, *([] if self.accepts is None else [self.accepts]), *passes, *(self.prepare or {}).values()]

    def __hash__(self) -> int:
        # `fn` need not be hashable. A partial equals only itself, and scoped kernels are keyed with partials.
        return hash((self.op, self.name, *[each for each in self._functions() if type(each) is partial]))


def _dtypes(given: object) -> Any:
    if given is None:
        return None
    if isinstance(given, Mapping):
        return {name: _dtypes(each) for name, each in given.items()}
    dtypes = tuple(as_list(given))
    for dtype in dtypes:
        if not isinstance(dtype, torch.dtype):
            raise bad_argument("dtypes", kind_of(dtype), "torch dtypes, or a dict of them by argument", of="Kernel")
    return dtypes


def _is_range(given: object) -> bool:
    def is_bound(bound: object) -> bool:
        return bound is None or is_capability(bound)

    return given is None or (isinstance(given, (tuple, list)) and len(given) == 2 and all(map(is_bound, given)))
