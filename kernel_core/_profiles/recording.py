"""Which kernels served which calls, to be saved as a profile that pins them."""

import os
from collections.abc import Iterable, Sequence
from dataclasses import dataclass

from .._errors import ProfileWarning, warn_caller
from .._ops.op import Op
from .._plugins.call import Call
from .ranges import exact_text
from .reading import rejected_at
from .records import Profile
from .workload import Case, Workload
from .writing import write_profile


@dataclass
class _Seen:
    example: str
    depth: int  # of the outermost scope that made such a call
    order: Sequence[str]  # the ranking in that scope
    kernels: dict[str, None]


class ProfileRecorder:
    """Its size follows the number of cases, however many calls there are."""

    def __init__(self) -> None:
        self._workload = Workload()
        self._cases: dict[Case, _Seen] = {}
        self._profiles: dict[Profile, None] = {}  # those in force, whose rejections hold for the new one too

    def add(self, op: Op, call: Call, kernel: str, order: Sequence[str], depth: int, profile: Profile | None) -> None:
        case = self._workload.case_of(op, call)
        seen = self._cases.get(case)
        if seen is None or depth < seen.depth:
            seen = self._cases[case] = _Seen(exact_text(op, call), depth, order, seen.kernels if seen else {})
        seen.kernels[kernel] = None
        if profile:
            self._profiles[profile] = None

    def save(self, path: str, references: Iterable[str]) -> None:
        """Kernels that shared a case are listed as they ranked, so that each call finds its own again.

        One that ran only by an inner scope or `backend=` needs no higher place: those rank above a profile.
        """
        choices = {}
        for case, seen in self._cases.items():
            ranked = [each for each in seen.order if each in seen.kernels]
            choices[case] = (tuple(dict.fromkeys([*ranked, *seen.kernels])), seen.example)
        if choices or not os.path.exists(path):
            rejected = rejected_at(path)
            for op, faults in (each for profile in self._profiles for each in profile.rejected.items()):
                rejected.setdefault(op, {}).update(faults)
            write_profile(path, self._workload.sections(choices), rejected, references)
        if not choices:
            warn_caller(f"the trace pins nothing: it saw no call to pin. An earlier {path} is kept", ProfileWarning)
