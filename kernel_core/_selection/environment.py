"""The KERNEL_CORE_* variables, read as people type them."""

import os
import re

from .._errors import ArgumentError
from .._plugins.records import canonical
from .policy import Layer, Rules

PREFIX = "KERNEL_CORE_"
_TRUE, _FALSE = ("1", "true", "yes", "on", "y", "t"), ("0", "false", "no", "off", "n", "f")


def read_environment() -> Layer:
    profile = None
    if path := os.path.expanduser(_text("PROFILE")):
        from .._profiles.reading import read_profile

        profile = read_profile(path, f"{PREFIX}PROFILE")
    return Layer((), _rules("PREFER"), _rules("DISABLE"), _rules("ONLY"), _flag("STRICT"), profile)


def _text(variable: str) -> str:
    # Windows' `set X="a"` and env files keep the quotes.
    return os.environ.get(PREFIX + variable, "").strip().strip("'\"").strip()


def _flag(variable: str) -> bool | None:
    text = _text(variable)
    if text and text.lower() not in _TRUE + _FALSE:
        raise ArgumentError(f"{PREFIX}{variable}: got {text!r}, expected 1, true, yes or on; or 0, false, no or off")
    return text.lower() in _TRUE if text else None


def _rules(variable: str) -> Rules | None:
    """`a,b` names backends for every op. `op=a,b` names them for one, up to the next `op=` or semicolon."""
    text = _text(variable)
    rules: dict[str | None, list[str]] = {}
    for clause in re.sub(r"\s*([=/])\s*", r"\1", re.sub(r"[\[\]'\"]", " ", text)).split(";"):
        op = None
        for item in clause.replace(",", " ").split():
            if "=" in item:
                op, _, item = item.partition("=")
                if not op or not item or "=" in item:
                    raise ArgumentError(f"{PREFIX}{variable}: got {text!r}, expected names like 'a,b' or 'rms_norm=a'")
            rules.setdefault(op and canonical(op), []).append(canonical(item))
    return tuple((op, tuple(names)) for op, names in rules.items()) or None
