"""The only module that touches torch's private functions."""

import ctypes
import inspect
import os
import pkgutil
import re
import sys
import weakref
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from functools import lru_cache, partial
from pathlib import Path
from typing import Any, NamedTuple, TypeVar

import torch
from torch.autograd import forward_ad, profiler
from torch.autograd.function import BackwardCFunction
from torch.utils import _python_dispatch, _pytree, checkpoint

from ._version import __version__

_F = TypeVar("_F", bound=Callable[..., Any])
_R = TypeVar("_R")
_T = TypeVar("_T", bound=torch.Tensor)

OLDEST = (2, 11)
# All that this module cannot do without, so that a torch that lacks one is refused at import and not in mid-run.
NEEDED = {
    "torch._C": (
        "DisableTorchFunction", "DisableTorchFunctionSubclass", "_DisableTorchDispatch",
        "DispatchKey", "_AutoDispatchBelowAutograd", "_DisableAutocast", "_SetExcludeDispatchKeyGuard",
        "_EnableTorchFunction", "_len_torch_function_stack", "_pop_torch_function_stack",
        "_push_on_torch_function_stack",
        "_are_functorch_transforms_active",
        "_current_graph_task_id", "_dispatch_has_kernel_for_dispatch_key", "_dispatch_key_for_device",
        "_get_tracing_state", "_has_storage", "_is_any_autocast_enabled", "_is_fwd_grad_enabled",
        "_is_torch_function_mode_enabled", "_is_tracing", "_len_torch_dispatch_stack", "_set_tracing_state",
        "_set_throw_on_mutable_data_ptr", "_get_function_stack_at", "_storage_Use_Count", "_VariableFunctions", "_nn",
        "_linalg", "_special", "_fft", "TensorBase", "TensorBase._use_count", "TensorBase._base",
    ),
    "torch._C._autograd": (
        "_get_current_graph_task_keep_graph",
        "_get_sequence_nr", "_pop_saved_tensors_default_hooks", "_push_saved_tensors_default_hooks",
        "_top_saved_tensors_default_hooks", "SavedTensor", "SavedTensor.data", "SavedTensor.unpack_hook",
    ),
    "torch._C._dynamo.eval_frame": ("_FrameAction", "_FrameExecStrategy", "set_code_exec_strategy"),
    "torch._C._profiler": ("_RecordFunctionFast",),
    "torch": ("Tensor._is_zerotensor", "Tensor._make_wrapper_subclass", "_disable_dynamo", "_is_functional_tensor"),
    "torch._library.simple_registry": ("singleton",),
    "torch._ops": ("_len_torch_dispatch_stack_pre_dispatch",),
    "torch.autograd.forward_ad": ("_current_level",),
    "torch.autograd.function": ("BackwardCFunction.apply", "BackwardCFunction._sequence_nr"),
    "torch.autograd.profiler": ("_is_profiler_enabled",),
    "torch.autograd.graph": ("_engine_run_backward",),
    "torch.utils._python_dispatch": ("_disable_current_modes",),
    "torch.utils._pytree": ("tree_leaves", "tree_map_only"),
    "torch.utils.checkpoint": ("_CheckpointFrame",),
}  # fmt: skip


def _check_torch() -> None:
    oldest = ".".join(map(str, OLDEST))
    misfit = f"kernel-core {__version__} cannot run on torch {torch.__version__}"
    if tuple(map(int, re.findall(r"\d+", torch.__version__)[:2])) < OLDEST:
        raise ImportError(f"{misfit}: it needs torch {oldest} or later. Upgrade torch.")
    for module, names in NEEDED.items():
        for name in names:
            try:
                pkgutil.resolve_name(f"{module}:{name}")
            except (AttributeError, ImportError):
                advice = f"Upgrade kernel-core, or install an earlier torch, from {oldest} on."
                raise ImportError(f"{misfit}, which lacks {module}.{name}. {advice}") from None


_check_torch()

is_dynamo_compiling = torch.compiler.is_dynamo_compiling
tree_map_only = _pytree.tree_map_only
# The names of torch's functions that take a `generator`.
DRAWING = re.compile("^rand|(bernoulli_?|inomial|poisson|normal_?|uniform_|exponential_|geometric_|cauchy_)$")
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
without_function_subclasses: Callable[[], Any] = torch._C.DisableTorchFunctionSubclass
jit_tracing: Callable[[], bool] = torch._C._is_tracing


@contextmanager
def plain_modes(*, gradients: bool) -> Iterator[None]:
    """Clear of the caller's inference mode, grad mode and autocast."""
    with torch.inference_mode(False), torch.set_grad_enabled(gradients), without_autocast():
        yield


@contextmanager
def above_autograd() -> Iterator[None]:
    """Within a torch op's implementation, autograd records nothing; within this block, it does again."""
    keys = torch._C.DispatchKey
    with ExitStack() as stack:
        for key in (keys.AutogradFunctionality, keys.AutogradOther, keys.AutogradNestedTensor, keys.ADInplaceOrView):
            stack.enter_context(torch._C._SetExcludeDispatchKeyGuard(key, False))
        yield


@contextmanager
def only_function_mode(mode: torch.overrides.TorchFunctionMode) -> Iterator[None]:
    """In the place of all the thread's function modes, even where those have been turned off."""
    others = [torch._C._pop_torch_function_stack() for _ in range(torch._C._len_torch_function_stack())]
    try:
        with torch._C._EnableTorchFunction(), mode:
            yield
    finally:
        for each in reversed(others):
            torch._C._push_on_torch_function_stack(each)


def foreign_function_modes() -> bool:
    """Whether any is active but the one that sets a default device."""
    modes = map(torch._C._get_function_stack_at, range(torch._C._len_torch_function_stack()))
    return any(type(each).__qualname__ != "DeviceContext" for each in modes)


# Torch's native functions, where no patch to `torch` or `torch.Tensor` reaches.
FUNCTIONS: Any = torch._C._VariableFunctions
METHODS: Any = torch._C.TensorBase
NEURAL: Any = torch._C._nn


def is_tensor_function(fn: Any) -> bool:
    """Whether a native function or method is one of torch's that compute with tensors."""
    homes = (FUNCTIONS, NEURAL, torch._C._linalg, torch._C._special, torch._C._fft)  # type: ignore[attr-defined]
    name = fn.__name__
    return getattr(fn, "__objclass__", None) is METHODS or any(getattr(each, name, None) is fn for each in homes)


def addresses_behind(tensor: torch.Tensor) -> list[int]:
    """Of torch's own records of a tensor, to prefetch: its `TensorImpl`, and what that one's first words point to."""
    own = int(tensor._cdata)
    words = (ctypes.c_uint64 * 8).from_address(own)[1:]  # past its virtual table
    return [own, own + 64, own + 128, *(each + at for each in words if each >> 40 and not each % 8 for at in (0, 64))]


def holders_of(tensor: torch.Tensor, storage: torch.UntypedStorage) -> int:
    """How many hold the tensor or its memory inside torch, beyond its own Python object, its base and `storage`."""
    own: int = METHODS._use_count(tensor)
    return int(own + torch._C._storage_Use_Count(storage._cdata) - (tensor._base is not None) - 3)


def is_tracing_gradients(tensors: Iterable[torch.Tensor]) -> bool:
    """Whether a compiler's tracer has these tensors, and wants no derivative but the backward one."""
    return (
        bool(_dispatch_modes())
        and any(map(not_plain_memory, tensors))
        and not (functorch_active() or forward_ad_active())
    )


_UNPACKS_SINGLY = hasattr(torch._C._autograd.SavedTensor, "unpack")  # torch 2.11 unpacks only all at once


def save_for_backward(ctx: Any, tensors: Sequence[torch.Tensor]) -> None:
    ctx.save_for_backward(*tensors)
    if not _UNPACKS_SINGLY:
        ctx.versions = [None if each.is_inference() else each._version for each in tensors]


class SavedTensors:
    """One backward pass's access to what `save_for_backward` saved.

    A write to a tensor that is not asked for is no error, except under compiled autograd.
    """

    def __init__(self, ctx: Any) -> None:
        self._ctx = ctx
        self._unpacked: dict[int, torch.Tensor] = {}  # a checkpoint lets each be unpacked only once

    def __getitem__(self, index: int) -> torch.Tensor:
        ctx = self._ctx
        if index not in self._unpacked and isinstance(ctx, BackwardCFunction):
            raw = ctx._raw_saved_tensors[index]
            if _UNPACKS_SINGLY:
                self._unpacked[index] = raw.unpack()
            elif raw.unpack_hook is None and raw.data._version == ctx.versions[index]:  # type: ignore[attr-defined]
                self._unpacked[index] = raw.data
        if index not in self._unpacked:
            self._unpacked = dict(enumerate(ctx.saved_tensors))  # raises torch's own error for one that was written to
        return self._unpacked[index]


def version_of(tensor: torch.Tensor) -> int:
    return int(tensor._version)


profiled: Callable[[str], Any] = torch._C._profiler._RecordFunctionFast
PROFILING = (vars(profiler), "_is_profiler_enabled")  # for the native key


def is_profiling() -> bool:
    return profiler._is_profiler_enabled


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


# For the native key, which leaves a call to Python if one of these or `function_modes` is true, or the dual level set.
UNUSUAL_STATE = (any_autocast, _dispatch_modes, functorch_active, jit_tracing)
DUAL_LEVEL = (vars(forward_ad), "_current_level")


def native_access() -> tuple[int, ...]:
    """What the native key needs to read a tensor without calling Python; `ImportError` if this torch will not say.

    That is where a Python tensor holds its `TensorImpl`, where that holds its dispatch keys, the keys that mark lazy
    values and inference mode, torch's library, and four functions of its stable C interface. The two places are found
    by looking for values that torch reports, so no version's layout is assumed.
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
        inference = torch._C.DispatchKeySet(keys.ADInplaceOrView).raw_repr()
        implementation = place(5, [(id(each), each._cdata) for each in tensors])
        key_set = place(26, [(each._cdata, torch._C._dispatch_keys(each).raw_repr()) for each in tensors])
        library = ctypes.CDLL(torch._C.__file__)
        names = ("get_storage_offset", "get_storage_size", "get_dtype", "grad_mode_is_enabled")
        functions = [ctypes.cast(library[f"aoti_torch_{name}"], ctypes.c_void_p).value or 0 for name in names]
    except (AttributeError, OSError, RuntimeError) as error:
        raise ImportError(str(error)) from error
    return implementation, key_set, lazy, inference, library._handle, *functions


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


@contextmanager
def unobserved() -> Iterator[None]:
    """No mode and no tracer sees the calls in this block."""
    with without_function_modes(), _python_dispatch._disable_current_modes(), jit_trace_paused():
        yield


def has_autocast_rule(aten_op: str, device_type: str) -> bool:
    """Whether this torch casts `aten_op` under autocast: its lists differ by device and by version."""
    key = f"Autocast{torch._C._dispatch_key_for_device(device_type)}"
    return torch._C._dispatch_has_kernel_for_dispatch_key(f"aten::{aten_op}", key)


def run_while_tracing(fn: _F) -> _F:
    """`torch.compiler.assume_constant_result`, without importing Dynamo."""
    fn._dynamo_marked_constant = True  # type: ignore[attr-defined]
    return fn


def between_graphs(fn: _F) -> _F:
    """Dynamo breaks its graph at a call of this function, which runs as written. What it calls is compiled again."""
    broken: _F = torch._disable_dynamo(fn, recursive=False)  # type: ignore[attr-defined, assignment]
    return broken


def never_compile_alone(*functions: Any) -> None:
    """Dynamo may still inline them. Called from uncompiled code, they and all that they call run as written."""
    frames: Any = torch._C._dynamo.eval_frame
    strategy = frames._FrameExecStrategy(frames._FrameAction.SKIP, frames._FrameAction.SKIP)
    for function in functions:
        frames.set_code_exec_strategy(function.__code__, strategy)


def owns_plain_storage(tensor: torch.Tensor) -> bool:
    """Whether a tensor that only the reference may read still keeps its elements in a storage of its own."""
    plain_dispatch = type(tensor).__torch_dispatch__ is torch.Tensor.__torch_dispatch__
    wrapped = not torch._C._has_storage(tensor) or torch._is_functional_tensor(tensor)
    return plain_dispatch and not wrapped and (tensor.is_cpu or tensor.is_cuda) and not tensor._is_zerotensor()


def _release_threads_at_forks() -> None:
    """GNU OpenMP's threads do not survive a fork, and a parallel region in the child would wait for them for ever.

    So the forking thread gives its team up first, and each process starts a new one when it needs it.
    """
    openmp = ctypes.CDLL(torch._C.__file__)  # finds the runtime that torch links, whatever its wheel has named it
    if not hasattr(openmp, "GOMP_parallel") or hasattr(openmp, "__kmpc_fork_call"):  # LLVM's looks after itself
        return
    if hasattr(openmp, "omp_pause_resource_all"):
        os.register_at_fork(before=lambda: openmp.omp_pause_resource_all(1))  # omp_pause_soft
    else:  # before GCC 9
        os.register_at_fork(after_in_child=lambda: torch.set_num_threads(1))


if hasattr(os, "register_at_fork"):
    _release_threads_at_forks()


def autograd_has_threads() -> bool:
    """On Linux, whether the engine has started its threads for devices, after which it refuses to run in a fork.

    The first backward pass starts them, even on the CPU, if there is a card or a GPU build has made fake tensors.
    """
    for name in Path("/proc/self/task").glob("*/comm"):
        with suppress(OSError):  # the thread has ended
            if name.read_bytes().startswith(b"pt_autograd_"):
                return True
    return False


def register_fake(library: torch.library.Library, name: str, fn: Callable[..., Any]) -> None:
    """`torch.library.register_fake` reads the caller's source file for each op, which would slow our import."""
    from torch._library.simple_registry import singleton

    singleton.find(f"{library.ns}::{name}").fake_impl.register(fn, "kernel_core", lib=library)


def span(shape: Sequence[int], strides: Sequence[int]) -> int:
    """The elements of storage from a tensor's first to its last."""
    return 0 if 0 in shape else 1 + sum((size - 1) * stride for size, stride in zip(shape, strides, strict=True))


def fits_storage(tensor: torch.Tensor) -> bool:
    """A storage can be resized under its tensors, as FSDP does; a view of a freed one even has a non-null pointer."""
    count = tensor.numel() if tensor.is_contiguous() else span(tensor.shape, tensor.stride())
    return not count or (int(tensor.storage_offset()) + count) * tensor.itemsize <= tensor.untyped_storage().nbytes()


def wrapper_tensor(kind: type[_T], like: torch.Tensor, device: torch.device) -> _T:
    """An instance of a subclass that has no memory of its own, with the sizes, strides, offset and dtype of `like`."""
    layout = like.shape, like.stride(), like.storage_offset()
    wrapper = torch.Tensor._make_wrapper_subclass(kind, *layout, dtype=like.dtype, device=device)
    if device.type != "meta":  # `to_dlpack` and its like would take the null pointer, and the process would die
        torch._C._set_throw_on_mutable_data_ptr(wrapper)
    return wrapper


def reshape_wrapper(wrapper: torch.Tensor, like: torch.Tensor) -> None:
    """Give a `wrapper_tensor` the sizes and strides that an op in place has given the values behind it."""
    if (wrapper.shape, wrapper.stride()) != (like.shape, like.stride()):
        with torch._C._DisableTorchDispatch():
            wrapper.as_strided_(like.shape, like.stride())


def refuse_sharing(kind: type, message: str) -> None:
    """`plain.data = wrapper` would leave `plain` with a null pointer, and torch tells the subclass nothing of it.

    It does ask an op whether the two are compatible. Only calls with a subclass, or under a mode, pass this key.
    """
    _unshared[kind] = message
    if _aten:
        return
    name, key = "_has_compatible_shallow_copy_type", "PythonTLSSnapshot"
    usual = torch.library.get_kernel(f"aten::{name}", key)

    def compatible(keys: Any, target: torch.Tensor, source: torch.Tensor) -> Any:
        for each, refusal in _unshared.items():
            if isinstance(source, each) and not isinstance(target, each):
                raise RuntimeError(refusal)
        return usual.call_boxed(keys, target, source)

    _aten.append(torch.library.Library("aten", "IMPL"))
    _aten[-1].impl(name, compatible, key, with_keyset=True)


_aten: list[torch.library.Library] = []  # a registration ends with its library
_unshared: dict[type, str] = {}


def written_by(op: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> list[Any]:
    """The arguments that one of torch's ops writes to."""
    parameters = op._schema.arguments
    given = dict(zip((each.name for each in parameters), args, strict=False)) | kwargs
    return _pytree.tree_leaves(
        [given.get(each.name) for each in parameters if each.alias_info and each.alias_info.is_write]
    )


def module_tables(module: torch.nn.Module) -> tuple[dict[str, Any], dict[str, Any], dict[str, Any]]:
    """A module's own parameters, buffers and children: the live dicts, with their entries of None."""
    return module._parameters, module._buffers, module._modules


def has_output_hooks(module: torch.nn.Module) -> bool:
    """Whether a hook of this module sees its output, or the gradient of that."""
    return bool(module._forward_hooks or module._backward_hooks or module._backward_pre_hooks)


def is_sharded(module: torch.nn.Module) -> bool:
    """Whether FSDP lends the module its weights, and may free them after the call."""
    return bool(vars(module).get("_is_fsdp_managed_module"))


def state_hook_tables(module: torch.nn.Module) -> tuple[dict[int, Any], dict[int, Any]]:
    """The live dicts of the hooks that run after `state_dict`, and before `load_state_dict`."""
    return module._state_dict_hooks, module._load_state_dict_pre_hooks


_forward_gradients_on = torch._C._is_fwd_grad_enabled
_graph_task = torch._C._current_graph_task_id
_autograd: Any = torch._C._autograd
_top_hooks: Callable[[bool], Any] = _autograd._top_saved_tensors_default_hooks
sequence_number: Callable[[], int] = _autograd._get_sequence_nr
# Unlike `torch.compiler.disable`, it imports Dynamo only when it is called.
_outside_dynamo: Callable[..., Any] = torch._disable_dynamo(lambda fn, *args: fn(*args))  # type: ignore[attr-defined]
_FUNCTIONS, _CHECKPOINTS = vars(torch.autograd.function), vars(checkpoint)


def uncompiled(fn: Callable[..., _R], *args: object) -> _R:
    """After a graph break, Dynamo would try to compile each function that this one calls."""
    result: _R = _outside_dynamo(fn, *args) if "torch._dynamo" in sys.modules else fn(*args)
    return result


def within_autograd() -> bool:
    """False unless this thread may be inside an `autograd.Function`, a checkpoint or a backward pass."""
    if is_dynamo_compiling():
        return bool(_outside_dynamo(within_autograd))
    return _top_hooks(True) is not None or within_node()


def within_node() -> bool:
    """Whether this thread is in a backward pass, or has the modes that a Function's forward has."""
    return _graph_task() != -1 or not (_forward_gradients_on() or torch.is_inference_mode_enabled())


def keeps_graph() -> bool:
    """Whether the running backward pass has `retain_graph`."""
    return bool(_autograd._get_current_graph_task_keep_graph())


# For the native key, which asks the same.
AUTOGRAD_STATE = (_graph_task, _top_hooks, _forward_gradients_on, torch.is_inference_mode_enabled)

Source = tuple[str, str]  # a function's file and qualified name, which Dynamo's rewriting keeps


class Passes(NamedTuple):
    """Where a thread stands in autograd. A pass has a *record*: a Function's `ctx`, or a checkpoint's own object."""

    second: Any  # the record of the innermost backward or recomputation that is running, or None
    first: list[Any]  # those of the forward passes inside that one; the `Source` of a forward that is given no `ctx`


def passes() -> Passes:
    """Torch tells neither, but Python's stack holds both. Few frames' locals are read: that prolongs their lives."""
    forwards = () if _forward_gradients_on() else _forwards(weakref.ref(BackwardCFunction.__subclasses__()[-1]))
    first, frame = _open_checkpoints(), sys._getframe().f_back
    while frame is not None and (code := frame.f_code).co_name != "_engine_run_backward":
        if forwards and (source := (code.co_filename, code.co_qualname)) in forwards:
            given = frame.f_locals.get(next(iter(code.co_varnames), ""))
            given = given[0] if type(given) is tuple and given else given  # a decorator's *args
            first.append(given if function_of(given) else source)
        elif frame.f_globals is _FUNCTIONS and code.co_qualname.startswith("BackwardCFunction.apply"):
            return Passes(frame.f_locals["self"], first)
        elif frame.f_globals is _CHECKPOINTS and code.co_freevars:
            # By its type: the names of these functions differ among torch's versions.
            for record in _checkpoints_among(frame.f_locals.values()):
                return Passes(record, first)
        frame = frame.f_back
    return Passes(None, first)


@lru_cache(maxsize=1)
def _forwards(newest: object) -> set[Source | None]:
    """Those of all Functions, until another is defined. From torch 2.14, `apply` has no frame to know them by."""
    functions = [getattr(each, "_forward_cls", None) for each in BackwardCFunction.__subclasses__()]
    return set(map(forward_of, functions))


def forward_of(function: type | None) -> Source | None:
    code = getattr(inspect.unwrap(getattr(function, "forward", id)), "__code__", None)
    return None if code is None else (code.co_filename, code.co_qualname)


@contextmanager
def without_saved_tensor_hooks() -> Iterator[list[Any]]:
    """Gives their stack, of which torch shows only the top. A checkpoint would count what a trial saves."""
    stack = []
    try:
        while (hooks := _top_hooks(True)) is not None:
            _autograd._pop_saved_tensors_default_hooks()
            stack.append(hooks)
        yield stack
    finally:
        for hooks in reversed(stack):
            _autograd._push_saved_tensors_default_hooks(*hooks)


def _open_checkpoints() -> list[Any]:
    """Each checkpoint that is not reentrant has a pair of hooks."""
    with without_saved_tensor_hooks() as stack:
        own = [pack for pack, _ in stack if getattr(pack, "__globals__", None) is _CHECKPOINTS]
    return _checkpoints_among(cell.cell_contents for pack in own for cell in pack.__closure__ or ())


def _checkpoints_among(values: Iterable[Any]) -> list[Any]:
    return [each for each in values if type(each) is checkpoint._CheckpointFrame]


def function_of(record: object) -> type | None:
    """The `autograd.Function` whose `ctx` this is."""
    return getattr(type(record), "_forward_cls", None)


def sequence_number_of(ctx: Any) -> int:
    """What `sequence_number` gave just before the Function was applied."""
    return int(ctx._sequence_nr())


# The method with which nn.DataParallel makes a module's shallow copy for each device.
REPLICATE = "_replicate_for_data_parallel"


def is_plain_fake(example: object) -> bool:
    """Of what Dynamo noted for a node: whether it stands for a dense tensor, and for no subclass or transform's."""
    is_fake = type(example).__name__ == "FakeTensor" and isinstance(example, torch.Tensor)
    return is_fake and example.layout == torch.strided and not example.is_nested  # type: ignore[attr-defined]


def inductor(device_types: set[str], mode: str | None, options: dict[str, Any] | None) -> Any:
    """Its backend for `torch.compile`, or None if a compiler that it needs is missing. It is slow to import."""
    from torch._inductor import compile, cpp_builder, exc, list_mode_options
    from torch.utils._triton import has_triton

    patches = (list_mode_options(mode) if mode else {}) | (options or {})
    try:
        ready = has_triton() if "cuda" in device_types else cpp_builder.get_cpp_compiler()
    except exc.InvalidCxxCompiler:
        return None
    return partial(compile, options=patches) if ready else None


@run_while_tracing
def may_break_graph() -> bool:
    """For code that Dynamo is tracing: whether it was asked for something less than one whole graph."""
    from torch._dynamo import symbolic_convert, utils  # too slow to import for `NEEDED`

    tracer = symbolic_convert.InstructionTranslator.current_tx()
    forbids = getattr(utils, "_get_error_on_graph_break", lambda: True)
    return not (getattr(tracer, "one_graph", True) or getattr(tracer, "export", True) or forbids())
