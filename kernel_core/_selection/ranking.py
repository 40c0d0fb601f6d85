"""The candidates for an op on a device, in order. Nothing here depends on a call's shapes or dtypes."""

from collections.abc import Mapping
from functools import cache

import torch

from .. import _cache
from .._errors import NoKernelError
from .._ops.op import Op
from .._plugins.plugin import Plugin
from .._plugins.records import CPU, PARTS, REFERENCE, SCOPE, Backend, Kernel, backend_of, canonical
from .._plugins.registration import Registered, register_kernels
from .._plugins.registry import plugins
from .._specs import Device
from . import scope
from .contenders import NOWHERE, Contender, Ranking, Standing
from .devices import plain_description
from .limits import hardware_limit
from .named import check_backends
from .policy import Policy, policy_for
from .process import INSTALL_HINT, OWN_REFERENCE, is_reference, layers_in_force, references, shuts_out_plugin


def ranking(op: Op, device: torch.device | Device, named: tuple[str, ...] | None) -> Ranking:
    """The ranking in the current scope, for a real device or an assumed one, among the backends `named`."""
    table, key = _cache.tables.rankings, (op, device, named, scope.current_key())
    found: Ranking | None = table.get(key)
    if found is None:
        found = _rank(op, device, named, policy_for(canonical(op.name), layers_in_force()))
        _cache.store(table, key, found)
    return found


def _rank(op: Op, device: torch.device | Device, named: tuple[str, ...] | None, policy: Policy) -> Ranking:
    check_backends(named or (), assumed=isinstance(device, Device))
    shared, serving, absent = _survey(device, policy)
    everyone = frozenset({CPU} if shared.type == CPU else ())

    def is_named(backend: str, *, reference: bool = False) -> bool:
        wanted = {backend_of(name) for name in named or ()}
        return named is None or bool(wanted & {canonical(backend), *everyone}) or (reference and REFERENCE in wanted)

    contenders = []
    for depth, kernels in enumerate(policy.kernels):
        scoped = Contender(SCOPE, None, shared, names=everyone, depth=depth)
        contenders += [_contender(scoped, each, policy._replace(only=None)) for each in kernels]
    for plugin, backend, described in serving:
        if is_named(backend.name, reference=backend.reference):
            names = everyone | {REFERENCE} if backend.reference else everyone
            base = Contender(backend.name, None, described, reference=backend.reference, names=names)
            base = base._replace(priority=(backend.priority, 0))
            for each in plugin.kernels(op):
                contenders.append(_contender(base._replace(hook=plugin.accepts(each.kernel)), each, policy))
            if plugin.broken:
                absent.append(Contender(backend.name, None, shared, plugin.broken, expected=True))
            elif named and not plugin.kernels(op) and not (backend.reference and op.body):
                absent.append(Contender(backend.name, None, shared, f"has no kernel for {op.name}"))
    if op.body:
        # An outsider's op is its own reference, and answers to the names of the built-in ops' reference too.
        names = everyone | {OWN_REFERENCE, *filter(is_reference, named or ())}
        base = Contender(REFERENCE, None, shared, reference=True, names=names)
        contenders.append(_contender(base, _body_kernel(op), policy))

    places = {name: index for index, name in reversed(list(enumerate(named or ())))}

    def precedence(contender: Contender) -> tuple[int, ...]:
        return _position(contender, places), contender.depth, _position(contender, policy.prefer)

    if named is not None:
        contenders = [each for each in contenders if each.names.intersection(named)]
    contenders = [each._replace(precedence=precedence(each)) for each in contenders]
    contenders.sort(
        key=lambda each: (
            each.precedence,
            -each.priority[0],
            -each.priority[1],
            "" if each.backend == SCOPE else canonical(each.id),  # scoped kernels keep their given order
        )
    )
    # A kernel's id names a kernel of this op, and so leaves the parts out.
    if op.parts and not (named and all("/" in name for name in named)):
        own = _parts(op, shared, policy)
        own = own._replace(precedence=precedence(own))
        ahead = [
            each.precedence < own.precedence or (each.precedence == own.precedence and not each.reference)
            for each in contenders
        ]
        contenders.insert(ahead.index(False) if False in ahead else len(ahead), own)
    contenders += sorted((each for each in absent if is_named(each.backend)), key=lambda each: each.backend)
    asked_for = frozenset((*(named or ()), *policy.prefer)) - {CPU}
    backends = [(backend.priority, plugin) for plugin, backend, _ in serving if is_named(backend.name)]
    usual = Ranking(contenders, shared, policy, asked_for, backends, _best_possible(named, policy))
    if policy.profile is None:
        return usual
    from .pinned import PinnedRanking

    return PinnedRanking(usual, op, policy.profile, named)


def _survey(
    device: torch.device | Device, policy: Policy
) -> tuple[Device, list[tuple[Plugin, Backend, Device]], list[Contender]]:
    """The device's description, the plugins that serve it with the description that each sees, and the others."""
    plain = device if isinstance(device, Device) else plain_description(device)
    able, absent = [], []

    def other_hardware(backend: Backend, described: Device) -> str | None:
        if backend.device_type not in ("any", described.type):
            return f"serves {backend.device_type} devices, not {described.type}"
        if backend.vendor and described.vendor and backend.vendor.lower() != described.vendor.lower():
            return f"serves {backend.vendor} devices, not {described.vendor}"
        return None

    for name, plugin in plugins().items():
        reason = shuts_out_plugin(policy, name, plain.type)
        backend = None if reason else plugin.backend()
        reason = reason or (other_hardware(backend, plain) if backend else None)
        if reason:
            absent.append(Contender(plugin.name, None, plain, reason))
            continue
        own = None if isinstance(device, Device) or plugin.unavailable() else plugin.describe(device)
        reason = plugin.broken if isinstance(device, Device) else plugin.unavailable()
        if reason:
            absent.append(Contender(plugin.name, None, plain, reason, expected=True))
        elif backend:
            able.append((plugin, backend, own))

    # A plugin's description serves the others too, except on the CPU, where it could only hide the core's from them.
    able.sort(key=lambda each: (-each[1].priority, each[1].name))
    shared = plain if plain.type == CPU else next((own for _, _, own in able if own), plain)
    serving = []
    for plugin, backend, own in able:
        if reason := other_hardware(backend, own or shared):
            absent.append(Contender(plugin.name, None, plain, reason))
        else:
            serving.append((plugin, backend, own or shared))
    return shared, serving, absent


def _contender(base: Contender, registered: Registered, policy: Policy) -> Contender:
    kernel = registered.kernel
    names = base.names | {canonical(base.backend), canonical(kernel.id)}
    reason = policy.shuts_out(names)
    if not reason and policy.profile and canonical(kernel.id) in (faults := policy.profile.rejected.get(kernel.op, {})):
        reason = f"rejected by the profile {policy.profile.path}: {faults[canonical(kernel.id)]}"
    if not reason and kernel.device_type not in (None, "any", base.device.type):
        reason = f"serves {kernel.device_type} devices, not {base.device.type}"
    return base._replace(
        registered=registered,
        names=names,
        expected=not reason and not base.reference,
        excluded_because=reason or hardware_limit(kernel, base.device),
        priority=(base.priority[0], kernel.priority),
    )


def _position(contender: Contender, places: Mapping[str, int]) -> int:
    return min((places[name] for name in contender.names if name in places), default=NOWHERE)


def _parts(op: Op, device: Device, policy: Policy) -> Contender:
    """An `only` for every op holds the ops of the body, and not the body itself."""
    policy = policy if policy.only_is_its_own else policy._replace(only=None)
    return _contender(Contender(PARTS, None, device), _parts_kernel(op), policy)._replace(expected=False)


def _best_possible(named: tuple[str, ...] | None, policy: Policy) -> Standing:
    """For any op's kernel, priority aside. A rule that shuts a backend out of one op outranks everything."""
    layers = layers_in_force()
    if any(op for layer in layers for op, _ in (*(layer.disable or ()), *(layer.only or ()))):
        return (-1,), False, 0
    depth = next((depth for depth, layer in enumerate(layers) if layer.registered), NOWHERE)
    by_op = any(op for layer in layers for op, _ in layer.prefer or ())
    preferred = 0 if by_op else min(policy.prefer.values(), default=NOWHERE)
    return (0 if named else NOWHERE, depth, preferred), policy.profile is None, 0


@cache
def _parts_kernel(op: Op) -> Registered:
    assert op.parts is not None
    return register_kernels(op, PARTS, [Kernel(op.name, op.parts, name=PARTS, differentiable=True)])[0]


@cache
def _body_kernel(op: Op) -> Registered:
    assert op.body is not None
    body = op.definition if op.parts else op.body
    return register_kernels(op, REFERENCE, [Kernel(op.name, body, name="definition", differentiable=True)])[0]


def reference_kernel(op: Op) -> Registered:
    """The op's definition, whatever the scope: what tracers record, and what tests take as the truth."""
    if op.body:
        return _body_kernel(op)
    for plugin in references():
        if not plugin.unavailable() and plugin.kernels(op):
            return plugin.kernels(op)[0]
    raise NoKernelError(f"{op.name} needs its reference here, and none is installed and enabled. {INSTALL_HINT}")
