"""What a profile does to the ranking for one call, and whether its choice still fits."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from operator import le

from ..._contracts.op import OPS, Op
from ..._errors import ArgumentError, ProfileWarning, warn_caller
from ..._plugins.call import Call, tensor_specs
from ..._plugins.records import REFERENCE, SCOPE, canonical
from ..._plugins.registry import plugins
from ..contenders import Contender, Ranking, Verdict
from ..limits import input_limit
from ..policy import Policy
from ..process import shut_out
from .checks import fitted, resembles
from .ranges import Kind, classify, exact_text
from .records import Pin, hardware_of
from .writing import version_of


@dataclass(frozen=True)
class Steering:
    """`ranking` is for the calls of one pin, or for those that the profile does not list."""

    guide: "Guide"
    ranking: Ranking
    pin: Pin | None
    settled: Contender | None  # if this one is chosen, the profile decided and nothing is amiss

    def review(
        self, call: Call, chosen: Contender | None, verdicts: list[Verdict], *, quiet: bool
    ) -> tuple[Contender | None, list[Verdict], str | None, str | None]:
        """The choice and its verdicts as they stand, the profile's path if it decided, and why it no longer fits."""
        guide, profile = self.guide, self.guide.profile
        if guide.misspelt and not quiet:
            message = f"in the profile {profile.path}, {guide.misspelt}"
            if self.ranking.strict and not guide.has_pins:  # with some, the name may well be another op's
                raise ArgumentError(f"{call.op}: {message}")
            guide.tell(message)
        if chosen is not None and chosen is self.settled:
            decided, misfit = True, None
        else:
            decided, misfit = self._fit(call, chosen, verdicts)
        if misfit:
            misfit = f"the profile {profile.path} no longer fits: {misfit}"
            if self.ranking.strict:
                refusal = "would replace a profile's choice, which strict mode forbids"
                verdicts = [(each, reason or refusal) for each, reason in verdicts]
                return None, verdicts, None, misfit
        if not quiet and chosen:
            if misfit:
                guide.tell(f"{call.op} runs {chosen.id}, since {misfit}. Tune or save the profile again.")
            elif decided and (drift := guide.drift(chosen)):
                guide.tell(f"the profile {profile.path} {drift}. Its choices hold; make it again to renew them.")
        return chosen, verdicts, profile.path if decided and not misfit else None, misfit

    def _fit(self, call: Call, chosen: Contender | None, verdicts: Sequence[Verdict]) -> tuple[bool, str | None]:
        guide, pin = self.guide, self.pin
        if chosen and chosen.backend == SCOPE:
            return False, None
        if pin is None:
            return False, guide.lost_backend
        refused = None
        for kernel in pin.kernels:
            contender = guide.contenders.get(kernel)
            if contender is None:
                if not guide.is_wanted(kernel, chosen):
                    continue
                # The workload's own scopes may shut it out, as they did when the next kernel was pinned.
                if reason := guide.policy.shuts_out_plugin(kernel.partition("/")[0], call.device.type):
                    refused = refused or f"it pins {kernel}, which is {reason}"
                    continue
                return False, f"it pins {kernel}, {guide.absence(kernel)}"
            if chosen and chosen.id == contender.id:
                return True, None
            if chosen and chosen.precedence < contender.precedence:
                continue
            reason = next((reason for each, reason in verdicts if each.id == contender.id), None)
            if contender.out and contender.expected:  # a limit of the hardware
                return False, f"it pins {kernel}, which {reason}"
            if contender.out or self._once_took(contender, pin, call):
                refused = refused or f"it pins {kernel}, which cannot run this call ({reason})"
        return False, refused or (None if chosen and chosen.names & guide.base.asked_for else guide.lost_backend)

    def _once_took(self, contender: Contender, pin: Pin, call: Call) -> bool:
        """Whether a kernel that declines this call must have changed. If not, the call is as good as unlisted."""
        assert contender.registered is not None
        tensors, alignment = tensor_specs(call), contender.registered.kernel.alignment
        if input_limit(contender.registered, call, tensors, layout=False):  # the same for all calls of one kind
            return True
        # A profile does not record addresses.
        misaligned = alignment and any(spec.alignment < alignment for _, spec in tensors)
        return not misaligned and exact_text(self.guide.op, call) == pin.example


class Guide:
    """A profile's part for one ranking: all that does not depend on the call is worked out once."""

    def __init__(self, op: Op, base: Ranking, policy: Policy, named: tuple[str, ...] | None) -> None:
        profile = policy.profile
        assert profile is not None
        self.op, self.base, self.policy, self.profile, self._named = op, base, policy, profile, named
        self.contenders = {canonical(each.id): each for each in base.contenders if each.registered}
        self._section = profile.section_for(base.device)
        self._hardware = hardware_of(base.device)
        self._drifts: dict[str, str | None] = {}
        pins = self._section.pins if self._section else ()
        self._listed: dict[Kind, list[Steering]] = {}
        rankings: dict[tuple[str, ...], Ranking] = {}
        for pin in pins:
            if pin.kind.op == op.name:
                pin = self._fitted(pin) if op.body else pin
                if pin.kernels not in rankings:
                    rankings[pin.kernels] = self._ranking(pin.kernels)
                steering = Steering(self, rankings[pin.kernels], pin, self.contenders.get(pin.kernels[0]))
                self._listed.setdefault(pin.kind, []).append(steering)
        self.unlisted = Steering(self, self._ranking(()), None, None)
        backends = {kernel.partition("/")[0] for pin in pins for kernel in pin.kernels}
        self.lost_backend = self._lost(sorted(backends)) if base.strict and not named else None
        self.misspelt = None if named else self._misspelt(pins)
        self.undisputed = self._undisputed()

    def steering(self, call: Call, reference_only: str | None) -> Steering:
        """A profile lists no call that only the reference can serve."""
        if self._listed and not reference_only:
            kind, sizes = classify(self.op, call)
            for each in self._listed.get(kind, ()):
                if each.pin and all(map(le, sizes, each.pin.box.high)) and all(map(le, each.pin.box.low, sizes)):
                    return each
        return self.unlisted

    @property
    def has_pins(self) -> bool:
        return bool(self._listed)

    def pins_against(self, backend: str) -> bool:
        """Whether the profile has choices for this op, and knows nothing of `backend`."""
        return self.has_pins and canonical(backend) not in self.profile.backends

    def _fitted(self, pin: Pin) -> Pin:
        try:
            return fitted(pin, self.op)
        except ValueError as error:
            raise ArgumentError(f"{self.op.name}: cannot use the profile {self.profile.path}: {error}") from None

    def _misspelt(self, pins: Sequence[Pin]) -> str | None:
        """A name that is unknown here may be another program's or machine's, unless it is nearly one of ours."""
        op, rejected = self.op.name, self.profile.rejected
        places = dict.fromkeys(rejected, "rejected") | {pin.kind.op: pin.place for pin in pins}
        for name, place in places.items():
            if name not in OPS and op in (resembles(name, OPS), name.partition("::")[2]):
                return f"{place} names the op '{name}', which is not defined. Did you mean '{op}'?"
        for kernel in sorted(rejected.get(op, {}).keys() - self.contenders.keys()):
            meant = resembles(kernel, self.contenders)
            if meant and meant not in rejected[op]:
                return f"rejected.{op} names the kernel '{kernel}', which is not installed. Did you mean '{meant}'?"
        return None

    def _undisputed(self) -> Contender | None:
        """The kernel that comes first whether a call is listed or not: where it accepts, no call need be looked up."""
        first = next((each for each in self.base.contenders if not each.out), None)
        leaders = [each.settled for listed in self._listed.values() for each in listed]
        if first is None or first.reference or not leaders or any(each is not first for each in leaders):
            return None
        return None if self.lost_backend or self.misspelt or self.drift(first) else first

    def _ranking(self, kernels: tuple[str, ...]) -> Ranking:
        base, order = self.base, {kernel: index for index, kernel in enumerate(kernels)}
        contenders = sorted(
            base.contenders, key=lambda each: (each.precedence, order.get(canonical(each.id), len(kernels)))
        )
        if base.strict:
            # Not `expected`, so that even a broken newcomer turns no call into a fallback.
            out = f"not recorded in the profile {self.profile.path}, and strict mode is on"
            recorded = {*self.profile.backends, SCOPE, REFERENCE}
            contenders = [
                each
                if canonical(each.backend) in recorded or (kernels and each.names & base.asked_for)
                else replace(each, out=each.out or out, expected=False)
                for each in contenders
            ]
        return replace(base, contenders=tuple(contenders), asked_for=base.asked_for | {*kernels})

    def _lost(self, backends: Sequence[str]) -> str | None:
        """Without one of its backends, the calls that a profile does not list could change kernels too."""
        for name in backends:
            plugin = plugins().get(name)
            if plugin is None and name != REFERENCE:
                return f"it records the backend {name}, which is not installed"
            if plugin and not shut_out(name) and (reason := plugin.unavailable()):
                return f"it records the backend {name}, which is unavailable ({reason})"
        return None

    def is_wanted(self, kernel: str, chosen: Contender | None) -> bool:
        """Whether a missing kernel would have been tried ahead of `chosen`, given `backend=` and `prefer`."""
        names = {kernel, kernel.partition("/")[0]}
        if self._named and "cpu" not in self._named and not names.intersection(self._named):
            return False
        asked_for = self.base.asked_for
        return not (chosen and chosen.names & asked_for) or bool(names & asked_for)

    def absence(self, kernel: str) -> str:
        backend = kernel.partition("/")[0]
        if backend not in plugins():
            return "whose backend is not installed"
        whole = (each.out for each in self.base.contenders if canonical(each.id) == backend)
        return f"whose backend cannot serve ({reason})" if (reason := next(whole, None)) else "which its backend lacks"

    def drift(self, chosen: Contender) -> str | None:
        """How the hardware or the backend's version differs from what the choice was made with."""
        name = chosen.backend
        if name not in self._drifts:
            assert self._section is not None
            then, now = self.profile.backends.get(canonical(name)), version_of(canonical(name))
            drifts = [
                f"was made on {self._section.hardware}, and this is {self._hardware}"
                * (self._section.hardware != self._hardware),
                f"was made with {name} {then}, and {now} is installed" * bool(then and now and then != now),
            ]
            self._drifts[name] = "; it ".join(filter(None, drifts)) or None
        return self._drifts[name]

    def tell(self, message: str) -> None:
        if message not in self.profile.told:
            warn_caller(message, ProfileWarning)
            self.profile.told.add(message)  # not reached if the warning is an error, which then comes on every call
