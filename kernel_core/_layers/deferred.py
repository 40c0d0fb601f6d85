"""The tensor that a head returns in the place of its logits, under `fused_loss`.

Autograd sees an ordinary tensor, and records each op on it as usual. Only the values are put off, beneath autograd,
until an op needs them. `cross_entropy` alone goes round that graph, straight to the head's operands.
"""

import copy
import threading
import weakref
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor
from torch.autograd.graph import GradientEdge, get_gradient_edge

from .._calling.autocast import autocast_dtype
from .._errors import ArgumentError
from .._torch import (
    ORDINARY_TYPES,
    interception,
    keeps_graph,
    never_compile_alone,
    passes,
    plain_modes,
    refuse_sharing,
    reshape_wrapper,
    span,
    tree_map_only,
    version_of,
    within_autograd,
    within_node,
    without_function_subclasses,
    wrapper_tensor,
    written_by,
)
from .logits import COPIES, FOLLOWED, Form, HeadCall

aten = torch.ops.aten
_SET_DATA = Tensor.data.__set__  # type: ignore[attr-defined]


def _open_checkpoints() -> int:
    return len(passes().first) if within_autograd() else 0


@dataclass
class LabelledCall:
    """One call of a model with labels, and what became of its logits. It holds no tensor."""

    is_open: bool = True
    fused: bool = False
    obstacle: str | None = None  # the first thing that computed the logits, or kept them from being put off
    checkpoints: int = field(default_factory=_open_checkpoints)

    def note(self, obstacle: str) -> None:
        self.obstacle = self.obstacle or obstacle

    def is_in_checkpoint(self) -> bool:
        """A checkpoint within the model computes again after the call has ended, and must save the same tensors."""
        return _open_checkpoints() != self.checkpoints


class _Value:
    """The values of one deferred tensor. Until they exist, `step` would make them from those of `parent`."""

    def __init__(self, parent: "_Value | None" = None, step: Callable[[Tensor], Tensor] = Tensor.detach) -> None:
        self.parent, self.step = parent, step
        self.tensor: Tensor | None = None


class _Source:
    """What all the tensors that come from one call of the head share."""

    def __init__(self, head: HeadCall, call: LabelledCall) -> None:
        self.head, self.call, self.learns = head, call, torch.is_grad_enabled() and bool(head.operands())
        self.waiting: list[weakref.ref[_Value]] = []  # each after its parent
        self.computed = self.watched = False
        self.edge: GradientEdge | None = None  # where the computed logits stand in the graph
        self.lock = threading.RLock()

    def compute(self, user: str) -> None:
        """All at once, since a later write to one of them must reach its views and not its copies."""
        with self.lock:
            if self.computed:
                return
            logits = self.head.logits()
            with plain_modes(gradients=True):
                self.edge = get_gradient_edge(logits) if logits.requires_grad else None
                for value in filter(None, (each() for each in self.waiting)):
                    before: Any = logits if value.parent is None else value.parent.tensor
                    value.tensor, value.parent = value.step(before), None
            self.computed = True
            self.call.note(f"the logits were computed for {user}")


class _Logits(torch.autograd.Function):
    """Gives the deferred logits their place in the graph."""

    @staticmethod
    def forward(ctx: Any, source: _Source, *operands: Tensor) -> Tensor:
        ctx.set_materialize_grads(False)
        ctx.source, head = source, source.head
        rows = torch.arange(head.x.shape[:-1].numel(), device="cpu").view(head.x.shape[:-1])
        like = torch.empty((*rows.shape, head.weight.shape[0]), dtype=head.dtype, device="meta")
        return DeferredLogits.of(source, like, _Value(), Form(rows))

    @staticmethod
    def backward(ctx: Any, grad: Tensor | None) -> tuple[Tensor | None, ...]:
        source: _Source | None = ctx.source
        if not keeps_graph():
            ctx.source = None  # as with saved tensors: a loss that is kept must not keep the head's operands
        if grad is None:
            return (None,) * len(ctx.needs_input_grad)
        if source is None:
            raise RuntimeError("Trying to backward through the logits a second time: the first needs retain_graph=True")
        source.compute("their gradient")
        assert source.edge is not None
        operands, again = source.head.operands(), torch.is_grad_enabled()
        return None, *torch.autograd.grad([source.edge], operands, [grad], retain_graph=True, create_graph=again)


def deferred(head: HeadCall, call: LabelledCall) -> Tensor:
    logits: Tensor = _Logits.apply(_Source(head, call), *head.operands())  # type: ignore[no-untyped-call]
    return logits


class DeferredLogits(Tensor):
    _source: _Source
    _value: _Value
    _form: Form | None  # None once its gradient is not the one that the form implies

    @classmethod
    def of(cls, source: _Source, like: Tensor, value: _Value, form: Form | None) -> "DeferredLogits":
        self = wrapper_tensor(cls, like, source.head.x.device)
        self._source, self._value, self._form = source, value, form
        source.waiting.append(weakref.ref(value))
        return self

    @classmethod
    def __torch_function__(cls, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        with without_function_subclasses():
            if function is torch.nn.functional.cross_entropy and len(args) == 2 and isinstance(args[0], cls):
                loss = args[0]._loss(args[1], **kwargs or {})
                if loss is not None:
                    return loss
            if function == _SET_DATA and isinstance(args[0], cls) and isinstance(args[1], Tensor):
                return args[0]._assign(args[1])
            return function(*args, **kwargs or {})

    def _present_form(self) -> Form | None:
        """A tensor can get another gradient without any op: by `detach_`, or from a Function that marks it dirty."""
        if self._source.learns and self.is_leaf:
            return None
        return self._form if self.is_inference() or not version_of(self) else None

    def _obstacle(self, target: Any, options: dict[str, Any]) -> str | None:
        """Why a `cross_entropy` with these further options is not what the op computes."""
        source = self._source
        given = [name for name, value in options.items() if isinstance(value, Tensor) or value not in (None, 0.0)]
        given += [name for name in ("size_average", "reduce") if options.get(name) is False]
        if given:
            return f"cross_entropy was given {' and '.join(given)}"
        if self.ndim != 2 or type(target) is not Tensor or target.dtype != torch.int64:
            return "the targets are not one class for each row"
        if source.watched:
            return "something asked for the gradient of the logits"
        if self.requires_grad != source.learns or (source.learns and not torch.is_grad_enabled()):
            return "the logits and the loss differ in whether they record gradients"
        if source.call.is_in_checkpoint():
            return "the loss is in a checkpoint"
        return interception()

    def _loss(self, target: Any, ignore_index: int = -100, reduction: str = "mean", **others: Any) -> Tensor | None:
        """None if it is not what the op computes. Torch then serves, or has its own error."""
        source, call, form = self._source, self._source.call, self._present_form()
        if source.computed or not call.is_open or form is None:
            return None
        if obstacle := self._obstacle(target, others):
            call.note(obstacle)
            return None
        try:
            loss = source.head.loss(form, target, ignore_index=ignore_index, reduction=reduction)
        except ArgumentError:
            return None
        call.fused = True
        return loss if autocast_dtype(self.device.type) else loss.to(self.dtype)

    @classmethod
    def __torch_dispatch__(cls, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:  # type: ignore[override]
        kwargs = kwargs or {}
        with without_function_subclasses():
            # Inference mode leaves `reshape` and its like whole.
            if torch.is_inference_mode_enabled() and (result := op.decompose(*args, **kwargs)) is not NotImplemented:
                return result
            if op in FOLLOWED and isinstance(args[0], cls):
                with args[0]._source.lock:
                    if (result := args[0]._followed(op, args[1:], kwargs)) is not None:
                        return result
            return _on_values(op, args, kwargs)

    def _followed(self, op: Any, rest: tuple[Any, ...], options: dict[str, Any]) -> "DeferredLogits | None":
        """The op's result, still put off; None if it is to be computed."""
        source, form = self._source, self._present_form()
        others = [each for each in rest if isinstance(each, Tensor)]
        if source.computed or any(type(each) not in ORDINARY_TYPES or each.device != self.device for each in others):
            return None
        if options.get("device", self.device) != self.device or options.get("pin_memory") or "alpha" in options:
            return None
        # Once the model has returned, only what wrappers do to every output: Accelerate widens it, and DDP clones it.
        is_wrapping = op is aten._to_copy.default or (op in (*COPIES, aten.detach.default) and within_node())
        if not (source.call.is_open or is_wrapping):
            return None
        is_cut = source.learns and (op is aten.detach.default or not torch.is_grad_enabled())
        options = {name: value for name, value in options.items() if name != "device"}
        with torch.inference_mode(self.is_inference() if op.is_view else torch.is_inference_mode_enabled()):
            skeleton = torch.empty(
                self.storage_offset() + span(self.shape, self.stride()), dtype=self.dtype, device="meta"
            )
            skeleton = skeleton.as_strided(self.shape, self.stride(), self.storage_offset())
            like = op(skeleton, *tree_map_only(Tensor, lambda each: each.to("meta"), rest), **options)
            after = form and form.after(op, self, rest, like)
            if after is None and not (op in COPIES or op is aten.detach.default):
                return None
            after = None if is_cut else after
            with plain_modes(gradients=False):
                rest = tree_map_only(Tensor, Tensor.clone, rest)
            return self.of(source, like, _Value(self._value, lambda tensor: op(tensor, *rest, **options)), after)

    def _computed(self, user: str) -> Tensor:
        self._source.compute(user)
        assert self._value.tensor is not None
        return self._value.tensor

    def _assign(self, value: Tensor) -> None:
        """`self.data = value`, which by itself would change only the wrapper."""
        self._computed("an assignment to data")
        _SET_DATA(self, values := value.detach())
        self._value.tensor = values._computed("data") if isinstance(values, DeferredLogits) else values

    def _ordinary(self, user: str) -> Tensor:
        return self._computed(user).detach().requires_grad_(self.requires_grad)

    # The fused loss would pass these by.

    def register_hook(self, hook: Any) -> Any:
        self._source.watched = True
        return super().register_hook(hook)  # type: ignore[no-untyped-call]

    @property
    def grad_fn(self) -> Any:  # type: ignore[override]
        self._source.watched = True
        return super().grad_fn

    def retain_grad(self) -> None:
        self._source.watched = True
        super().retain_grad()

    # Torch serves these from a tensor's own memory, and this one has none.

    def tolist(self) -> Any:
        return self._computed("tolist").tolist()

    def numpy(self, *, force: bool = False) -> Any:
        return self._ordinary("numpy").numpy(force=force)

    def data_ptr(self) -> int:
        return self._computed("data_ptr").data_ptr()

    def untyped_storage(self) -> Any:
        return self._computed("untyped_storage").untyped_storage()

    def __dlpack__(self, **options: Any) -> Any:
        return self._ordinary("DLPack").__dlpack__(**options)

    def __reduce_ex__(self, protocol: Any) -> Any:
        return self._ordinary("pickling").__reduce_ex__(protocol)

    def __deepcopy__(self, memo: dict[int, Any]) -> Any:
        return copy.deepcopy(self._ordinary("deepcopy") if self.is_leaf else self.clone(), memo)

    def __repr__(self) -> str:  # type: ignore[override]
        return repr(self._ordinary("printing"))


never_compile_alone(DeferredLogits.__torch_function__, DeferredLogits.__torch_dispatch__)
refuse_sharing(DeferredLogits, "under kernelize(fused_loss=True), the logits have no memory to share. Use their .data.")


def _on_values(op: Any, args: Any, kwargs: Any) -> Any:
    name = op.__name__.partition(".")[0]
    written = [each for each in written_by(op, args, kwargs) if isinstance(each, DeferredLogits)]
    plain_args, plain_kwargs = tree_map_only(DeferredLogits, lambda each: each._computed(name), (args, kwargs))
    result = op(*plain_args, **plain_kwargs)
    owners = {id(each._value.tensor): each for each in written}
    for each in written:
        reshape_wrapper(each, each._computed(name))
    return tree_map_only(Tensor, lambda tensor: owners.get(id(tensor), tensor), result)
