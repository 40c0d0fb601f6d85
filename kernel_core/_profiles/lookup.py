"""What a profile says of one op on one device."""

from collections.abc import Collection
from operator import le

from .._errors import ArgumentError
from .._ops.op import OPS, Op
from .._plugins.call import Call
from .._plugins.records import backend_of, canonical
from .._specs import Device
from .checks import fitted, resembles
from .ranges import Kind, classify, exact_text
from .records import Pin, Profile, hardware_of
from .writing import version_of


class ProfileLookup:
    def __init__(self, profile: Profile, op: Op, device: Device) -> None:
        self.profile, self._op, self._hardware = profile, op, hardware_of(device)
        self._section = profile.section_for(device)
        self._device_pins = self._section.pins if self._section else ()
        self.pins = [self._fitted(pin) for pin in self._device_pins if pin.kind.op == op.name]
        self._by_kind: dict[Kind, list[Pin]] = {}
        for pin in self.pins:
            self._by_kind.setdefault(pin.kind, []).append(pin)

    def _fitted(self, pin: Pin) -> Pin:
        try:
            return fitted(pin, self._op) if "::" in self._op.name else pin  # the others were checked on reading
        except ValueError as error:
            raise ArgumentError(f"{self._op.name}: cannot use the profile {self.profile.path}: {error}") from None

    def pin_for(self, call: Call) -> Pin | None:
        if self.pins:
            kind, sizes = classify(self._op, call)
            for pin in self._by_kind.get(kind, ()):
                if all(map(le, sizes, pin.box.high)) and all(map(le, pin.box.low, sizes)):
                    return pin
        return None

    def is_example(self, pin: Pin, call: Call) -> bool:
        """Whether this is the very call that the choice was made on."""
        return exact_text(self._op, call) == pin.example

    def pinned_backends(self) -> list[str]:
        """For any op on this device."""
        return sorted({backend_of(kernel) for pin in self._device_pins for kernel in pin.kernels})

    def misspelling(self, kernels: Collection[str]) -> str | None:
        """A name that is unknown here may be another program's or machine's, unless it is nearly one of ours."""
        op, rejected = self._op.name, self.profile.rejected
        places = dict.fromkeys(rejected, "rejected") | {pin.kind.op: pin.place for pin in self._device_pins}
        for name, place in places.items():
            if name not in OPS and op in (resembles(name, OPS), name.partition("::")[2]):
                return f"{place} names the op '{name}', which is not defined. Did you mean '{op}'?"
        for kernel in sorted(rejected.get(op, {}).keys() - kernels):
            meant = resembles(kernel, kernels)
            if meant and meant not in rejected[op]:
                return f"rejected.{op} names the kernel '{kernel}', which is not installed. Did you mean '{meant}'?"
        return None

    def drift(self, backend: str) -> str | None:
        """How the hardware or the backend's version differs from what the choices were made with."""
        then, now = self.profile.backends.get(canonical(backend)), version_of(canonical(backend))
        made_on = self._section.hardware if self._section else self._hardware
        drifts = [
            f"was made on {made_on}, and this is {self._hardware}" * (made_on != self._hardware),
            f"was made with {backend} {then}, and {now} is installed" * bool(then and now and then != now),
        ]
        return "; it ".join(filter(None, drifts)) or None
