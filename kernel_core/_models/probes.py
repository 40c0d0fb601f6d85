"""Trying a guess on a stand-in: a copy of a module with its code, random weights and no hooks.

Real weights would hide wrong guesses (a norm's start as ones), and may be huge, in half precision or on a GPU.
"""

import contextvars
import copy
from collections.abc import Callable, Hashable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any, TypeVar

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from .._errors import NoKernelError
from .._layers.replacement import Mismatch, Replacement
from .._measure.comparison import not_near
from .._selection.settings import use
from .._torch import DRAWING, module_tables, plain_modes

_M = TypeVar("_M", bound=nn.Module)
_T = TypeVar("_T")

WIDTH = 24  # of a stand-in's hidden states, where its code lets the weights decide
# Errors are measured against the largest value of each row. The two GELUs differ by about 2e-4 on that scale.
TOLERANCE = 3e-5
_BASE_ATTRIBUTES = frozenset(vars(nn.Module())) | {"_compiled_call_impl"}
_generator: contextvars.ContextVar[torch.Generator] = contextvars.ContextVar("kernel_core.probe_generator")


class _Draws(Mismatch):
    pass


class _NoDraws(TorchFunctionMode):
    """Keeps a probe from torch's generator. All threads share that, so restoring it would repeat their numbers."""

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if _draws(getattr(func, "__name__", ""), args, kwargs):
            raise _Draws("it draws random numbers")
        return func(*args, **kwargs)


def _draws(name: str, args: tuple[Any, ...], kwargs: dict[str, Any]) -> bool:
    if name == "scaled_dot_product_attention":
        return bool(args[4] if len(args) > 4 else kwargs.get("dropout_p"))
    if "dropout" in name:
        options = dict(zip(("input", "p", "train"), args, strict=False)) | kwargs
        return bool(options.get("p") and options.get("training", options.get("train")))
    if name.startswith("rrelu"):
        return bool(kwargs.get("training", True))
    if name == "multi_head_attention_forward":
        return bool(kwargs.get("training", True) and args[10])
    if not (DRAWING.search(name) or name == "gumbel_softmax") or kwargs.get("generator") is not None:
        return False
    filled = args[0] if args else kwargs.get("tensor")
    return not getattr(filled, "is_meta", False)


def isolated(work: Callable[[], _T]) -> _T:
    """Run probes on the reference, clear of other threads and the caller's scope, traces, autocast and grad mode."""

    def run() -> _T:
        _generator.set(torch.Generator().manual_seed(0))
        with use(prefer="reference", strict=False), plain_modes(gradients=False), _NoDraws():
            if torch.get_default_device().type == "cpu":
                return work()
            with torch.device("cpu"):
                return work()

    return contextvars.Context().run(run)


@contextmanager
def probing() -> Iterator[None]:
    """A module that cannot run a probe is not what we took it for."""
    try:
        yield
    except (Mismatch, NoKernelError):
        raise
    except Exception as error:
        message = str(error).partition("\n")[0]
        raise Mismatch(f"a probe raised {type(error).__name__}: {message:.100}") from error


def noise(*shape: int) -> Tensor:
    return torch.randn(shape, generator=_generator.get(), dtype=torch.float32)


def random_like(tensor: Tensor) -> Tensor:
    if tensor.ndim != 2:
        return noise(*tensor.shape)
    # Each row is a shifted copy of one random vector, which is many times quicker to draw than a matrix.
    rows, columns = tensor.shape
    return noise(2 * rows + columns).as_strided((rows, columns), (2, 1)).contiguous()


def rows_of_every_size(*shape: int, sizes: Sequence[float]) -> Tensor:
    """Inputs whose rows take `sizes` in turn, off centre: small ones expose an epsilon, and large ones a clamp."""
    x = noise(*shape) + 0.5
    rows = x.view(-1, shape[-1])
    rows *= torch.tensor([sizes[index % len(sizes)] for index in range(len(rows))], dtype=x.dtype)[:, None]
    return x


def random_linear(inputs: int, outputs: int, *, bias: bool, gain: float = 1.0) -> nn.Linear:
    linear = nn.Linear(inputs, outputs, bias=bias, device="meta")
    linear.weight = nn.Parameter(random_like(linear.weight) * (gain * inputs**-0.5))
    if bias:
        linear.bias = nn.Parameter(noise(outputs) * (gain / 2))
    return linear.eval()


def stand_in(module: _M, substitutes: Mapping[nn.Module, nn.Module] | None = None, width: int | None = None) -> _M:
    """A float32 copy on the CPU, in eval mode. `width` is the new length of the module's own vectors."""
    if substitutes and module in substitutes:
        return substitutes[module]  # type: ignore[return-value]
    new = object.__new__(type(module))
    nn.Module.__init__(new)
    for name, value in _own_attributes(module).items():
        vars(new)[name] = copy.copy(value) if type(value) in (list, dict, set) else value
    (parameters, buffers, children), (new_parameters, new_buffers, new_children) = map(module_tables, (module, new))
    for name, tensor in parameters.items():
        new_parameters[name] = None if tensor is None else nn.Parameter(noise(width) if width else random_like(tensor))
    for name, tensor in buffers.items():
        new_buffers[name] = None if tensor is None else _on_cpu(tensor)
    for name, child in children.items():
        new_children[name] = None if child is None else stand_in(child, substitutes)
    if width and "normalized_shape" in vars(new):
        vars(new)["normalized_shape"] = (width,)
    new.training = False
    return new


def _on_cpu(buffer: Tensor) -> Tensor:
    dtype = torch.float32 if buffer.is_floating_point() else buffer.dtype
    return noise(*buffer.shape).to(dtype) if buffer.is_meta else buffer.detach().to("cpu", dtype, copy=True)


def agree(ours: object, theirs: object, tolerance: float = TOLERANCE) -> bool:
    if not isinstance(theirs, Tensor) or getattr(ours, "dtype", None) != theirs.dtype:
        return False
    return not not_near(ours, theirs, tolerance * theirs.detach().double().abs().amax(-1, keepdim=True))


def same_gradients(candidate: Replacement, x: Tensor) -> bool:
    """A `detach` or a straight-through estimator shows in no output."""
    with torch.enable_grad():
        leaves = [x.clone().requires_grad_(), *candidate.module.parameters()]
        outputs = [run(leaves[0]) for run in (candidate.run, candidate.own)]
        seed = noise(*outputs[0].shape)
        ours, theirs = (torch.autograd.grad(each, leaves, seed, materialize_grads=True) for each in outputs)
    return all(agree(a.flatten(), b.flatten(), 1e-3) for a, b in zip(ours, theirs, strict=True))


def same_in_training(candidate: Replacement, x: Tensor) -> bool:
    expected = candidate.own(x)
    candidate.module.train()
    try:
        return agree(candidate.own(x), expected)
    except _Draws:
        return False
    finally:
        candidate.module.eval()


def fingerprint(module: nn.Module) -> Hashable:
    """Equal for modules whose stand-ins would be alike, so that one probe serves every layer of a model."""

    def of(value: Any) -> Hashable:
        if isinstance(value, (tuple, list)):
            return tuple(map(of, value))
        return value if isinstance(value, (bool, int, float, str)) else id(value)

    def size_of(tensor: Tensor | None) -> Hashable:
        if tensor is None or nn.parameter.is_lazy(tensor):
            return None
        return type(tensor), tensor.dtype, tensor.layout, tensor.shape

    parameters, buffers, children = module_tables(module)
    return (
        type(module),
        *((name, of(value)) for name, value in _own_attributes(module).items()),
        *((name, size_of(each)) for name, each in parameters.items()),
        *((name, id(each)) for name, each in buffers.items()),
        *((name, None if each is None else fingerprint(each)) for name, each in children.items()),
    )


def _own_attributes(module: nn.Module) -> dict[str, Any]:
    held = vars(module).items()
    return {name: value for name, value in held if name not in _BASE_ATTRIBUTES and not isinstance(value, Replacement)}
