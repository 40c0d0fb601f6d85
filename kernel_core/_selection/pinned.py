"""A ranking under a profile: its pins go first, and a choice that departs from them is a misfit."""

import copy
from collections.abc import Sequence
from functools import cache

from .._errors import ArgumentError
from .._ops.arguments import items
from .._ops.op import Op
from .._plugins.call import Call
from .._plugins.records import CPU, RESERVED, SCOPE, backend_of, canonical
from .._plugins.registry import plugins
from .._profiles.lookup import ProfileLookup
from .._profiles.records import Pin, Profile
from .contenders import Choice, Contender, Ranking, Verdict
from .limits import input_limit
from .process import shut_out, shuts_out_plugin


class PinnedRanking(Ranking):
    """For the calls of one `pin`, or for those that the profile does not list."""

    pin: Pin | None = None

    def __init__(self, usual: Ranking, op: Op, profile: Profile, named: Sequence[str] | None) -> None:
        self.lookup = ProfileLookup(profile, op, usual.device)
        self._usual, self._named = usual, named
        vars(self).update(vars(usual), contenders=self._ordered(()))
        self._by_id = {canonical(each.id): each for each in usual.contenders if each.registered}
        self._lost_backend = self._lost() if usual.strict and not named else None
        self._misspelling = None if named else self.lookup.misspelling(self._by_id.keys())
        self._drift = cache(self.lookup.drift)
        self._listed: dict[int, PinnedRanking] = {}  # by the id of the pin

    def _ordered(self, kernels: tuple[str, ...]) -> list[Contender]:
        usual, profile, order = self._usual, self.lookup.profile, {kernel: n for n, kernel in enumerate(kernels)}
        ranked = sorted(usual.contenders, key=lambda each: (each.precedence, order.get(canonical(each.id), len(order))))
        ranked = [each._replace(pinned=True) if canonical(each.id) in order else each for each in ranked]
        if not usual.strict:
            return ranked
        # Not `expected`, so that even a broken newcomer turns no call into a fallback.
        reason = f"not recorded in the profile {profile.path}, and strict mode is on"
        recorded = {*profile.backends, *RESERVED}
        return [
            each
            if canonical(each.backend) in recorded or (kernels and each.names & usual.asked_for)
            else each._replace(excluded_because=each.excluded_because or reason, expected=False)
            for each in ranked
        ]

    def _lost(self) -> str | None:
        """Without one of its backends, the calls that a profile does not list could change kernels too."""
        for name in self.lookup.pinned_backends():
            plugin = plugins().get(name)
            if plugin is None and name not in RESERVED:
                return f"it records the backend {name}, which is not installed"
            if plugin and not shut_out(name) and (reason := plugin.unavailable()):
                return f"it records the backend {name}, which is unavailable ({reason})"
        return None

    def for_call(self, call: Call, reference_only: str | None) -> Ranking:
        """A profile lists no call that only the reference can serve."""
        pin = None if reference_only else self.lookup.pin_for(call)
        if pin is None:
            return self
        if id(pin) not in self._listed:
            own = copy.copy(self)
            own.pin, own.contenders, own.asked_for = pin, self._ordered(pin.kernels), self.asked_for | {*pin.kernels}
            self._listed[id(pin)] = own
        return self._listed[id(pin)]

    def holds_for_all_sizes(self, choice: Choice) -> bool:
        """So it does if every pin names the kernel that comes first anyway, and there is nothing to warn of."""
        first = next((each for each in self._usual.contenders if not each.excluded_because), None)
        if (
            first is None
            or choice.chosen is None
            or first.registered is not choice.chosen.registered
            or first.reference
            or self._lost_backend
        ):
            return False
        undisputed = all(pin.kernels[0] == canonical(first.id) for pin in self.lookup.pins)
        return undisputed and not self._drift(first.backend) and not first.reads_sizes

    def reviewed(self, choice: Choice, *, quiet: bool) -> Choice:
        call, chosen, profile = choice.call, choice.chosen, self.lookup.profile
        if self._misspelling and not quiet:
            message = f"in the profile {profile.path}, {self._misspelling}"
            if self.strict and not self.lookup.pins:  # with some, the name may well be another op's
                raise ArgumentError(f"{call.op}: {message}")
            profile.warn_once(message)
        decided, misfit = self._fit(call, chosen, choice.verdicts)
        if misfit:
            misfit = f"the profile {profile.path} no longer fits: {misfit}"
            if self.strict:
                refusal = "would replace a profile's choice, which strict mode forbids"
                return Choice(call, None, [(each, why or refusal) for each, why in choice.verdicts], None, None, misfit)
        if not quiet and chosen:
            if misfit:
                profile.warn_once(f"{call.op} runs {chosen.id}, since {misfit}. Tune or save the profile again.")
            elif decided and (drift := self._drift(chosen.backend)):
                profile.warn_once(f"the profile {profile.path} {drift}. Its choices hold; make it again to renew them.")
        return choice._replace(profile=profile.path if decided else None, misfit=misfit)

    def _fit(self, call: Call, chosen: Contender | None, verdicts: Sequence[Verdict]) -> tuple[bool, str | None]:
        """Whether the profile decided, or else why its choice no longer fits."""
        if chosen and chosen.backend == SCOPE:
            return False, None
        if self.pin is None:
            return False, self._lost_backend
        asked = chosen is not None and bool(chosen.names & self._usual.asked_for)
        refused = None
        for kernel in self.pin.kernels:
            contender = self._by_id.get(kernel)
            if contender is None:
                if not self._is_wanted(kernel, asked):
                    continue
                # The workload's own scopes may shut it out, as they did when the next kernel was pinned.
                if reason := shuts_out_plugin(self.policy, backend_of(kernel), call.device.type):
                    refused = refused or f"it pins {kernel}, which is {reason}"
                    continue
                return False, f"it pins {kernel}, {self._absence(kernel)}"
            if chosen and chosen.registered is contender.registered:
                return True, None
            if chosen and chosen.precedence < contender.precedence:
                continue
            reason = next((reason for each, reason in verdicts if each.registered is contender.registered), None)
            if contender.excluded_because and contender.expected:  # a limit of the hardware
                return False, f"it pins {kernel}, which {reason}"
            if contender.excluded_because or self._once_took(contender, self.pin, call):
                refused = refused or f"it pins {kernel}, which cannot run this call ({reason})"
        return False, refused or (None if asked else self._lost_backend)

    def _once_took(self, contender: Contender, pin: Pin, call: Call) -> bool:
        """Whether a kernel that declines this call must have changed. If not, the call is as good as unlisted."""
        assert contender.registered is not None
        if input_limit(contender.registered, call, layout=False):  # the same for all calls of one kind
            return True
        least = contender.registered.kernel.alignment or 1  # a profile does not record addresses
        aligned = all(getattr(spec, "alignment", least) >= least for _, spec in items(call))
        return aligned and self.lookup.is_example(pin, call)

    def _is_wanted(self, kernel: str, chosen_was_asked_for: bool) -> bool:
        """Whether a missing kernel would have been tried ahead of the chosen one, given `backend=` and `prefer`."""
        names = {kernel, backend_of(kernel)}
        if self._named and CPU not in self._named and not names.intersection(self._named):
            return False
        return not chosen_was_asked_for or bool(names & self._usual.asked_for)

    def _absence(self, kernel: str) -> str:
        backend = backend_of(kernel)
        if backend not in plugins():
            return "whose backend is not installed"
        whole = (each.excluded_because for each in self._usual.contenders if canonical(each.id) == backend)
        return f"whose backend cannot serve ({reason})" if (reason := next(whole, None)) else "which its backend lacks"
