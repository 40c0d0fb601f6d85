"""The only module that touches torch's private functions."""

import ctypes
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any, TypeVar

import torch
from torch.autograd import forward_ad

_F = TypeVar("_F", bound=Callable[..., Any])

ORDINARY_TYPES = (torch.Tensor, torch.nn.Parameter)

any_autocast: Callable[[], bool] = torch._C._is_any_autocast_enabled
if torch.backends.mps.is_built():  # torch leaves MPS out of that answer
    any_autocast = lambda: torch._C._is_any_autocast_enabled() or torch.is_autocast_enabled("mps")  # noqa: E731
below_autograd: Callable[[], Any] = torch._C._AutoDispatchBelowAutograd
functorch_active: Callable[[], bool] = torch._C._are_functorch_transforms_active
without_autocast: Callable[[], Any] = torch._C._DisableAutocast
_dispatch_modes = torch._C._len_torch_dispatch_stack
function_modes: Callable[[], bool] = torch._C._is_torch_function_mode_enabled
without_function_modes: Callable[[], Any] = torch._C.DisableTorchFunction
jit_tracing: Callable[[], bool] = torch._C._is_tracing


def forward_ad_active() -> bool:
    return forward_ad._current_level >= 0


def interception() -> str | None:
    """What is watching this thread's torch calls, and would miss the work of a kernel that reads raw memory."""
    if _dispatch_modes() or (function_modes() and torch._ops._len_torch_dispatch_stack_pre_dispatch()):
        return "a torch dispatch mode is active"
    if functorch_active():
        return "a torch.func transform is active"
    if forward_ad._current_level >= 0:
        return "forward-mode AD is active"
    if jit_tracing():
        return "torch.jit.trace is active"
    return None


# For the native key, which leaves a call to Python if any of these answers true or the dual level is set.
UNUSUAL_STATE = (any_autocast, _dispatch_modes, function_modes, functorch_active, jit_tracing)
DUAL_LEVEL = (vars(forward_ad), "_current_level")


def native_access() -> tuple[int, ...]:
    """What the native key needs to read a tensor without calling Python; `ImportError` if this torch will not say.

    That is where a Python tensor holds its `TensorImpl`, where that holds its dispatch keys, the keys that mark lazy
    values, and the addresses of three functions of torch's stable C interface. The two places are found by looking for
    values that torch reports, so no version's layout is assumed.
    """

    def place(words: int, probes: list[tuple[int, int]]) -> int:
        for offset in range(0, 8 * words, 8):
            if all(ctypes.c_uint64.from_address(start + offset).value == wanted for start, wanted in probes):
                return offset
        raise ImportError("this torch's tensors are laid out in an unknown way")

    try:
        with without_function_modes(), torch._C._DisableTorchDispatch():
            plain = torch.empty(1, device="cpu")
            tensors = [plain, torch._neg_view(plain)]
        keys = torch._C.DispatchKey
        lazy = sum(torch._C.DispatchKeySet(key).raw_repr() for key in (keys.Negative, keys.Conjugate, keys.ZeroTensor))
        implementation = place(5, [(id(each), each._cdata) for each in tensors])
        key_set = place(26, [(each._cdata, torch._C._dispatch_keys(each).raw_repr()) for each in tensors])
        library = ctypes.CDLL(torch._C.__file__)
        names = ("get_storage_offset", "get_storage_size", "grad_mode_is_enabled")
        functions = [ctypes.cast(library[f"aoti_torch_{name}"], ctypes.c_void_p).value or 0 for name in names]
    except (AttributeError, OSError, RuntimeError) as error:
        raise ImportError(str(error)) from error
    return implementation, key_set, lazy, *functions


def not_plain_memory(tensor: torch.Tensor) -> str | None:
    """What the tensor is, if its values are something other than the bytes at its data pointer."""
    if type(tensor) not in ORDINARY_TYPES:
        return f"a {type(tensor).__name__}"
    if tensor.is_meta:
        return "a meta tensor"
    if tensor.is_neg() or tensor.is_conj():
        return "lazily negated or conjugated"
    if not torch._C._has_storage(tensor) or torch._is_functional_tensor(tensor) or tensor._is_zerotensor():
        return "a wrapper tensor"
    if not tensor.is_cpu and tensor.device.type in ("xla", "lazy"):
        return "a lazy tensor"
    return None


@contextmanager
def jit_trace_paused() -> Iterator[None]:
    """Under torch.jit.trace sizes are tensors, and comparing them warns; inside this block they are integers."""
    state = torch._C._get_tracing_state()
    torch._C._set_tracing_state(None)  # type: ignore[attr-defined]
    try:
        yield
    finally:
        torch._C._set_tracing_state(state)  # type: ignore[attr-defined]


def has_autocast_rule(aten_op: str, device_type: str) -> bool:
    """Whether this torch casts `aten_op` under autocast: its lists differ by device and by version."""
    key = f"Autocast{torch._C._dispatch_key_for_device(device_type)}"
    return torch._C._dispatch_has_kernel_for_dispatch_key(f"aten::{aten_op}", key)


def run_while_tracing(fn: _F) -> _F:
    """`torch.compiler.assume_constant_result`, without importing Dynamo."""
    fn._dynamo_marked_constant = True  # type: ignore[attr-defined]
    return fn


def owns_plain_storage(tensor: torch.Tensor) -> bool:
    """Whether a tensor that only the reference may read still keeps its elements in a storage of its own."""
    plain_dispatch = type(tensor).__torch_dispatch__ is torch.Tensor.__torch_dispatch__
    wrapped = not torch._C._has_storage(tensor) or torch._is_functional_tensor(tensor)
    return plain_dispatch and not wrapped and (tensor.is_cpu or tensor.is_cuda) and not tensor._is_zerotensor()


def register_fake(library: torch.library.Library, name: str, fn: Callable[..., Any]) -> None:
    """`torch.library.register_fake` reads the caller's source file for each op, which would slow our import."""
    from torch._library.simple_registry import singleton

    singleton.find(f"{library.ns}::{name}").fake_impl.register(fn, "kernel_core", lib=library)


def fits_storage(tensor: torch.Tensor) -> bool:
    """A storage can be resized under its tensors, as FSDP does; a view of a freed one even has a non-null pointer."""
    if tensor.is_contiguous():
        span = tensor.numel()
    else:
        span = 1 + sum((size - 1) * stride for size, stride in zip(tensor.shape, tensor.stride(), strict=True))
    return not span or (int(tensor.storage_offset()) + span) * tensor.itemsize <= tensor.untyped_storage().nbytes()


def module_tables(module: torch.nn.Module) -> tuple[dict[str, Any], dict[str, Any], dict[str, Any]]:
    """A module's own parameters, buffers and children: the live dicts, with their entries of None."""
    return module._parameters, module._buffers, module._modules


def hook_tables(module: torch.nn.Module) -> tuple[dict[int, Any], ...]:
    """The live dicts of the hooks that a call of the module runs, those for every module aside."""
    return module._forward_pre_hooks, module._forward_hooks, module._backward_pre_hooks, module._backward_hooks


# The method with which nn.DataParallel makes a module's shallow copy for each device.
REPLICATE = "_replicate_for_data_parallel"

GLOBAL_HOOK_TABLES: tuple[dict[int, Any], ...] = (
    torch.nn.modules.module._global_forward_pre_hooks,
    torch.nn.modules.module._global_forward_hooks,
)
