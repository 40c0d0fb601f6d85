"""The autograd node of a kernel that has a `Gradient`."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from contextlib import nullcontext
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor

from .. import _torch
from .._errors import KernelCoreError, KernelUnavailable, NoKernelError, kind_of
from .._ops.arguments import Arguments, as_outputs, map_items, tensors, tensors_of
from .._ops.op import Op
from .._plugins.call import Call
from .._plugins.registration import Registered
from .._selection import scope
from .._selection.ranking import reference_kernel
from .fallback import announce
from .keeping import Keeper, Source, is_plain_memory, with_source

_TENSOR = object()  # a tensor's place among the arguments that a node keeps


class Differentiated(NamedTuple):
    """Runs a kernel on calls like `call`. `pack` gives the arguments as the kernel takes them."""

    op: Op
    registered: Registered
    call: Call
    strict: bool
    pack: Callable[[Arguments], Arguments]

    def run(self, /, **arguments: Any) -> Any:
        outputs = _Kernel.apply(self, arguments, *[each for _, each in tensors(arguments)])  # type: ignore[no-untyped-call]
        return outputs[0] if self.op.returns == 1 else outputs

    def forward(self, given: Arguments) -> tuple[list[Tensor], Sequence[Tensor | None]]:
        """The kernel's results, and what it saves."""
        assert self.registered.kernel.gradient is not None
        returned = self.registered.kernel.gradient.forward(**given)
        if not (isinstance(returned, tuple) and len(returned) == 2 and isinstance(returned[1], (tuple, list))):
            raise self.error(f"forward returned {kind_of(returned)}, expected (result, a tuple of tensors to save)")
        results, saved = as_outputs(returned[0]), returned[1]
        if len(results) != self.op.returns or not all(isinstance(each, Tensor) for each in results):
            raise self.error(f"forward's result is {kind_of(returned[0])}, expected {self.op.returns} tensors")
        for each in saved:
            if not isinstance(each, Tensor | None):
                raise self.error(
                    f"forward saves {kind_of(each)}, expected tensors; backward can take other arguments by name"
                )
        return results, saved

    def error(self, problem: str) -> KernelCoreError:
        return KernelCoreError(f"the gradient of kernel {self.registered.kernel.id} for {self.op.name}: {problem}")


class _Kernel(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, how: Differentiated, arguments: Arguments, *inputs: Tensor) -> tuple[Tensor, ...]:
        given = how.pack(arguments)
        results, saved = how.forward(given)
        # The scope owns a scoped kernel's functions, and its block may end before the backward pass.
        ctx.how, ctx.scope = how, scope.current.get()
        ctx.arguments = map_items(arguments, lambda _, value: _TENSOR if isinstance(value, Tensor) else value)
        named = tensors(arguments)
        ctx.inputs, ctx.identities = [(name, each.shape) for name, each in named], [*map(id, inputs)]
        ctx.options = {name: given.get(name, how.call[name]) for name in how.registered.for_backward}
        ctx.options |= {
            name: None
            for name in ctx.options
            if ctx.arguments.get(name) is _TENSOR and name not in (how.registered.kernel.prepare or ())
        }
        keeper, learning = Keeper(inputs), {name for name, each in named if each.requires_grad}
        ctx.for_kernel = [*map(keeper.for_kernel, saved)]
        ctx.for_reference = [
            keeper.for_reference(each, matters=how.op.gradients_read(name, learning)) for name, each in named
        ]
        _torch.save_for_backward(ctx, keeper.tensors)
        # A quantized weight stays among the arguments, where autograd does not watch it.
        ctx.watched = [(each, _torch.version_of(each)) for each in tensors_of(ctx.arguments) if not each.is_inference()]
        return tuple([each.detach() for each in results])  # outputs that are views could not be written to

    @staticmethod
    def backward(ctx: Any, *grads: Tensor) -> tuple[Tensor | None, ...]:
        return _torch.uncompiled(_Kernel._backward, ctx, grads)  # compiled autograd would trace the kernel itself

    @staticmethod
    def _backward(ctx: Any, grads: tuple[Tensor, ...]) -> tuple[Tensor | None, ...]:
        how, needed, held = ctx.how, ctx.needs_input_grad[2:], _torch.SavedTensors(ctx)
        if any(_torch.version_of(each) != version for each, version in ctx.watched):
            raise RuntimeError(
                f"a quantized weight that {how.op.name} needs for gradient computation has been modified by an inplace "
                "operation. Load or change weights after backward()."
            )
        with _torch.without_autocast():
            if not torch.is_grad_enabled() and not _torch.interception() and all(map(is_plain_memory, grads)):
                try:
                    return None, None, *_by_the_kernel(ctx, held, grads, needed)
                except KernelUnavailable as error:
                    reason = f"the backward of {how.registered.kernel.id}: {error or 'raised KernelUnavailable'}"
                    if how.strict:
                        raise NoKernelError(f"strict mode forbids a fallback for {how.op.name}. {reason}") from None
                    announce(how.call, reason)
                except Exception as error:
                    error.add_note(f"raised by the backward of kernel {how.registered.kernel.id} for {how.op.name}")
                    raise
            return None, None, *_by_the_reference(ctx, held, grads, needed)


def recomputable(result: Tensor, *inputs: Tensor) -> Tensor:
    """`result`, for nodes that are to keep `inputs` in its place, if one kernel made it of just those."""
    node: Any = result.grad_fn
    given = {id(each): each for each in inputs if not each.is_inference()}
    if not (isinstance(getattr(node, "how", None), Differentiated) and given.keys() >= set(node.identities)):
        return result
    make = partial(_run_again, node.how, node.arguments)
    return with_source(result, Source(make, [given[each] for each in node.identities]))


def _filled(arguments: Arguments, inputs: Iterable[Tensor]) -> Arguments:
    rest = iter(inputs)
    return map_items(arguments, lambda _, value: next(rest) if value is _TENSOR else value)


def _run_again(how: Differentiated, arguments: Arguments, inputs: Sequence[Tensor]) -> Any:
    arguments = _filled(arguments, inputs)
    return how.run(**arguments) if torch.is_grad_enabled() else how.forward(how.pack(arguments))[0][0]


def _by_the_kernel(
    ctx: Any, held: _torch.SavedTensors, grads: tuple[Tensor, ...], needed: Sequence[bool]
) -> Iterable[Tensor | None]:
    how: Differentiated = ctx.how
    kernel, needs = (
        how.registered.kernel,
        frozenset(name for (name, _), wanted in zip(ctx.inputs, needed, strict=True) if wanted),
    )
    assert kernel.gradient is not None
    saved = tuple([each(held) for each in ctx.for_kernel])
    with _torch.profiled(f"kc::{how.op.name} {kernel.id} backward") if _torch.is_profiling() else nullcontext():
        found = kernel.gradient.backward(grads, saved, needs, **ctx.options)
    if not isinstance(found, Mapping):
        raise how.error(f"backward returned {kind_of(found)}, expected a dict with the keys {sorted(needs)}")
    listed = {name: iter(value if isinstance(value, (list, tuple)) else [value]) for name, value in found.items()}
    gradients = []
    for (name, shape), wanted in zip(ctx.inputs, needed, strict=True):
        gradient = next(listed.get(name, iter(())), None)
        # Autograd would take None for zeros, and sum a larger tensor down to the shape.
        if wanted and not (isinstance(gradient, Tensor) and gradient.shape == shape):
            came = f"the shape {list(gradient.shape)}" if isinstance(gradient, Tensor) else kind_of(gradient)
            raise how.error(f"backward gave {came} for '{name}', expected a tensor of shape {list(shape)}")
        if wanted and not (gradient.is_floating_point() or gradient.is_complex()):  # type: ignore[union-attr]
            raise how.error(f"backward gave integers for '{name}', expected a floating tensor")
        gradients.append(gradient if wanted else None)
    return gradients


def _by_the_reference(
    ctx: Any, held: _torch.SavedTensors, grads: tuple[Tensor, ...], needed: Sequence[bool]
) -> Iterable[Tensor | None]:
    again = torch.is_grad_enabled()
    with torch.enable_grad():
        inputs = [each(held) for each in ctx.for_reference]
        arguments = _filled(ctx.arguments, inputs)
        outputs = as_outputs(reference_kernel(ctx.how.op).kernel.fn(**dict(ctx.how.call) | arguments))
    ends = [(output, grad) for output, grad in zip(outputs, grads, strict=True) if output.requires_grad]
    starts = [each for each, wanted in zip(inputs, needed, strict=True) if wanted]
    found = iter(
        torch.autograd.grad(
            [each for each, _ in ends], starts, [each for _, each in ends], create_graph=again, allow_unused=True
        )
    )
    return [next(found) if wanted else None for wanted in needed]
