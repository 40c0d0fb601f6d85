"""Making a profile by measurement. Only this file is imported with the package."""

import os
from collections.abc import Callable

from .._errors import bad_argument, kind_of
from .._files import checked_path
from .report import Tuning


def tune(
    fn: Callable[[], object], path: str | os.PathLike[str], *, budget: float = 60.0, progress: bool = True
) -> Tuning:
    """Run `fn()` once, check and time every kernel that accepts the calls it made, and write the winners to `path`.

    `budget` is the seconds that checking and timing may take, after `fn` has returned; the heaviest calls go first.
    `progress` prints a line to stderr as each is done. The random generators are put back as they were before
    `fn` ran, unless the process has another thread, which may be drawing from them.
    """
    if not callable(fn):
        raise bad_argument("fn", kind_of(fn), "a function without arguments, such as lambda: model(x)", of="tune")
    if isinstance(budget, bool) or not isinstance(budget, (int, float)) or not budget >= 0:
        raise bad_argument("budget", kind_of(budget), "seconds: zero or more, or math.inf", of="tune")
    if not isinstance(progress, bool):
        raise bad_argument("progress", kind_of(progress), "True or False", of="tune")
    from .tuning import tuned

    return tuned(fn, checked_path(path, "path", "tune"), budget, progress)
