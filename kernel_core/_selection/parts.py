"""The candidate `parts`: a composite op's body. It ranks with the best kernel that any of its ops would get.

Which calls the body makes may depend on sizes, so it is run on meta tensors, where nothing is computed. That costs far
more than a choice does, and is done only where the answer can matter.
"""

from collections.abc import Callable, Iterator
from functools import cached_property, lru_cache
from typing import Any

import torch

from .. import _cache
from .._ops.arguments import items, map_items, tensors
from .._ops.bodies import served_by
from .._ops.op import OPS, Op
from .._plugins.records import PARTS, REFERENCE, SCOPE, Kernel
from .._quantized import QuantizedWeight, stored_shapes
from .._specs import QuantizedSpec, TensorSpec, spec_of, spec_with
from .._torch import only_function_mode, plain_modes, span, without_function_modes, without_saved_tensor_hooks
from . import scope
from .contenders import Choice, Contender, Ranking, Request
from .named import backend_names
from .policy import Policy
from .ranking import ranking, reference_kernel

_FIRST = (-1,)  # a precedence ahead of all others
_PLACES = [
    getattr(torch.Tensor, name).__get__ for name in ("device", "is_cpu", "is_cuda", "is_xpu", "is_mps", "is_meta")
]


def names_for_parts(named: tuple[str, ...] | None) -> tuple[str, ...] | None:
    """The `backend=` of the ops in a body, given that of its call."""
    return tuple(name for name in named or () if name != PARTS) or None


class Parts:
    """For one call. `select` is the selector, which the ops of the body go through as any call does."""

    def __init__(self, request: Request, select: Callable[[Request], Choice]) -> None:
        self._request, self._select = request, select
        self.was_asked = False

    def in_order(self, ranked: Ranking) -> Iterator[Contender]:
        """The contenders, with `parts` moved ahead of the first that one of its kernels outranks."""
        contenders = ranked.contenders
        place = next((n for n, each in enumerate(contenders) if each.backend == PARTS and not each.excluded_because), 0)
        for index, fused in enumerate(contenders[: 0 if self._request.reference_only else place]):
            asks = not fused.excluded_because and self._has_rivals(fused, ranked)
            if asks and (precedence := self._outranks(fused)):
                yield contenders[place]._replace(precedence=precedence)
                yield from map(self._unless_it_bypasses, contenders[index:place] + contenders[place + 1 :])
                return
            yield fused
        yield from contenders[0 if self._request.reference_only else place :]

    def _unless_it_bypasses(self, fused: Contender) -> Contender:
        """Should the parts decline, a fused kernel may serve over a higher backend, but not over the user's word."""
        for choice, policy in () if fused.excluded_because else self.calls[0]:
            scoped = choice.chosen is not None and choice.chosen.depth < fused.depth
            if scoped or (fused.backend != SCOPE and policy.shuts_out(fused.names)):
                reason = f"would bypass the {'scoped kernel' if scoped else 'settings'} for {choice.call.op}"
                return fused._replace(excluded_because=reason, expected=False)
        return fused

    def _has_rivals(self, fused: Contender, ranked: Ranking) -> bool:
        """Whether a kernel of any op could outrank it."""
        best, own = ranked.best_of_parts, fused.standing
        if _loses_ties(fused):
            return True
        if best[:2] != own[:2] or fused.pinned:
            return best < own
        frozen = {type(spec) for _, spec in items(self._request.arguments) if getattr(spec, "frozen", False)}
        higher = [plugin for priority, plugin in ranked.backends if priority > fused.priority[0]]
        kernels = ((op, each.kernel) for plugin in higher for op in list(OPS.values()) for each in plugin.kernels(op))
        return any(_could_be_packed(op, kernel, frozen) for op, kernel in kernels)

    def _outranks(self, fused: Contender) -> tuple[int, ...] | None:
        """The precedence with which it does, if it does. A tie goes to a fused kernel that does not yield it."""
        calls, is_whole = self.calls
        if not is_whole:  # the calls that are not known might be any
            return _FIRST
        found: list[tuple[int, ...]] = []
        for choice, policy in calls:
            if fused.backend != SCOPE and policy.shuts_out(fused.names):
                found.append(_FIRST)
            if part := choice.chosen:
                # A profile that pins an op to the fused kernel's own backend has nothing against that kernel.
                part = part._replace(pinned=False) if part.backend == fused.backend else part
                is_ahead = part.standing <= fused.standing if _loses_ties(fused) else part.standing < fused.standing
                found += [part.precedence] * is_ahead
        return min(found, default=None)

    def objection(self, ranked: Ranking, heard: int, *, in_any_case: bool) -> str | None:
        """Why an op of the body has no kernel, asked after so many contenders were `heard`.

        If no other could serve, that op's own error will say so as well. Under a tracer, sizes may be symbolic.
        """
        others = [each for each in ranked.contenders[heard:] if each.backend != PARTS and not each.excluded_because]
        matters = in_any_case or any(not each.reference or each.names & ranked.asked_for for each in others)
        for choice, _ in self.calls[0] if (matters or self.was_asked) and not self._request.reference_only else ():
            if choice.chosen is None:
                reasons = [f"{each.id}: {why}" for each, why in choice.verdicts if why and each.registered]
                return (
                    f"no kernel can run its {choice.call.op} ({choice.misfit or '; '.join(reasons) or 'none has one'})"
                )
        return None

    @cached_property
    def calls(self) -> tuple[list[tuple[Choice, Policy]], bool]:
        """What each call of the body would get, nested bodies' too; and whether the body could run to its end."""
        self.was_asked = True
        request, tables = self._request, _cache.tables
        key = None if tables.set_aside else _without_growth(request)
        if earlier := tables.rankings.get(key):
            return [self._again(*step) for step in earlier], True
        rehearsal = _Rehearsal(request, self._select)
        assert request.op.parts is not None
        with plain_modes(gradients=request.needs_grad), without_function_modes(), without_saved_tensor_hooks():
            try:
                rehearsal.run(request.op.parts, map_items(request.arguments, rehearsal.stand_in))
            except _PluginRaised as raised:
                raise raised.args[0] from None
            except Exception:  # it reads a value, say. If the fault is its own, the real call will show it
                return rehearsal.calls, False
        if key and rehearsal.is_whole and len(rehearsal.calls) == len(rehearsal.requests):  # so none was nested
            _cache.store(tables.rankings, key, list(zip(rehearsal.calls, rehearsal.requests, strict=True)))
        return rehearsal.calls, rehearsal.is_whole

    def _again(self, call: tuple[Choice, Policy], asked: tuple[Request, dict[str, str]]) -> tuple[Choice, Policy]:
        """A call from an earlier step of the decoding, with the arguments that have grown since."""
        request, growing = asked
        grown = {own: self._request.arguments[name] for own, name in growing.items()}
        return (self._select(request._replace(arguments=request.arguments | grown)), call[1]) if grown else call


def _loses_ties(fused: Contender) -> bool:
    return fused.registered is not None and fused.registered.kernel.behind_parts and not fused.pinned


def _without_growth(request: Request) -> tuple[object, ...] | None:
    """What the steps of one decoding have in common, so that one rehearsal serves them all."""
    if not request.op.growing:
        return None
    arguments = dict(request.arguments)
    for name, axis in request.op.growing.items():
        if (spec := arguments[name]) is not None:
            arguments[name] = spec.shape[:axis], spec.shape[axis:][1:], spec.dtype, spec.requires_grad, spec.frozen
    return PARTS, request.op, *arguments.values(), *request[2:], scope.current_key()


def _could_be_packed(op: Op, kernel: Kernel, frozen: set[type]) -> bool:
    """Whether a body that is given frozen weights of these kinds of spec has one for each that the kernel packs."""
    packed = [each for each in op.parameters if each.name in (kernel.prepare or ()) and not each.nullable]
    return all(
        (each.kind == "tensor" and TensorSpec in frozen) or (each.takes_quantized and QuantizedSpec in frozen)
        for each in packed
    )


class _PluginRaised(Exception):
    """From a hook, and so no fault of the body's."""


class _Rehearsal(torch.overrides.TorchFunctionMode):
    def __init__(self, request: Request, select: Callable[[Request], Choice]) -> None:
        self._request, self._select = request, select
        self._given: dict[int, tuple[object, TensorSpec | QuantizedSpec, str]] = {}  # by the id of each stand-in
        self.calls: list[tuple[Choice, Policy]] = []
        self.requests: list[tuple[Request, dict[str, str]]] = []  # each with the body's names for its growing arguments
        self.is_whole = True
        specs = [each for _, each in items(request.arguments) if isinstance(each, (TensorSpec, QuantizedSpec))]
        self._device = specs[0].device if specs else torch.device(request.device.type)

    def run(self, body: Callable[..., Any], arguments: dict[str, Any]) -> Any:
        with only_function_mode(self):
            return served_by(self.serve, body, **arguments)

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        self.is_whole &= func not in _PLACES  # it may do something else on the real device
        return func(*args, **kwargs or {})

    def stand_in(self, name: str, spec: Any) -> Any:
        made: Any
        if isinstance(spec, QuantizedSpec):
            made = _meta_weight(spec)
        elif isinstance(spec, TensorSpec):
            offset = spec.alignment % 64 // spec.dtype.itemsize
            made = torch.empty(offset + span(spec.shape, spec.strides), dtype=spec.dtype, device="meta")
            if spec.requires_grad and self._request.needs_grad:
                made = made.requires_grad_().clone()  # a leaf could not be written to
            made = made.as_strided(spec.shape, spec.strides, offset)
        else:
            return spec
        self._given[id(made)] = made, spec, name
        return made

    def _spec(self, name: str, value: Any) -> Any:
        if id(value) in self._given:
            return self._given[id(value)][1]
        if isinstance(value, QuantizedWeight):
            return QuantizedSpec(value.shape, value.bits, value.group_size, self._device)
        if isinstance(value, torch.Tensor):
            return spec_with(spec_of(value, int(value.storage_offset()) * value.itemsize), device=self._device)
        return value

    def _choice(self, request: Request) -> Choice:
        """From one decoding step to the next, most of a body's calls are the same."""
        tables, key = _cache.tables, (request.op, *request.arguments.values(), *request[2:], scope.current_key())
        choice: Choice | None = None if tables.set_aside else tables.rankings.get(key)
        if choice is None:
            choice = self._select(request)
            _cache.store(tables.rankings, key, choice)
        return choice

    def serve(self, op: Op, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        with without_function_modes():
            return self._serve(op, args, kwargs)

    def _serve(self, op: Op, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        outer, own = self._request, {name: each for name, each in kwargs.items() if name not in _OPTIONS}
        arguments = op.checked(op.bind(args, own))
        named = backend_names(kwargs.get("backend"), op.name) or names_for_parts(outer.named)
        needs_grad = torch.is_grad_enabled() and any(each.requires_grad for _, each in tensors(arguments))
        request = Request(op, map_items(arguments, self._spec), outer.device, needs_grad, None, named)
        given = {name: self._given[id(each)][2] for name, each in arguments.items() if id(each) in self._given}
        self.requests.append((request, {name: theirs for name, theirs in given.items() if theirs in outer.op.growing}))
        try:
            choice = self._choice(request)
        except Exception as error:
            raise _PluginRaised(error) from None
        self.calls.append((choice, ranking(op, outer.device, named).policy))
        if choice.chosen and choice.chosen.backend == PARTS:
            self.calls += choice.parts.calls[0]
            self.is_whole &= choice.parts.calls[1]
        if op.body and not op.parts and choice.chosen and choice.chosen.backend == REFERENCE:  # it may call ops too
            return self.run(op.body, arguments)
        if op.outputs is None:
            return served_by("references", reference_kernel(op).kernel.fn, **arguments)
        results = [torch.empty(shape, dtype=dtype, device="meta") for shape, dtype in op.outputs(arguments)]
        results = [
            each.requires_grad_().clone() if needs_grad and each.is_floating_point() else each for each in results
        ]
        return results[0] if op.returns == 1 else tuple(results) or None


_OPTIONS = ("backend", "device_type")


@lru_cache(maxsize=64)
def _meta_weight(spec: QuantizedSpec) -> QuantizedWeight:
    codes, scales = stored_shapes(spec.shape, spec.bits, spec.group_size)
    tensors = (
        torch.empty(codes, dtype=torch.uint8, device="meta"),
        torch.empty(scales, dtype=torch.bfloat16, device="meta"),
    )
    return QuantizedWeight(*tensors, spec.shape, spec.bits, spec.group_size)
