"""Which names a new plugin may take."""

import importlib.util
import keyword
import re
import sys

from ..._errors import ArgumentError
from ..._plugins.records import RESERVED, canonical
from ..._plugins.registry import plugins
from ..._selection.process import FIRST_PARTY

# Valid at once as a backend, a folder, a distribution and (with "_" for "-") a module.
_FORM = re.compile(r"[a-z][a-z0-9]*([_-][a-z0-9]+)*")
_LONGEST = 32  # keeps the generated lines within the formatter's width


def package_of(name: str) -> str:
    return f"{canonical(name)}_kernels"


def check_name(name: str) -> None:
    """Raise `ArgumentError` unless a backend, its folder and its package can take their names from this one."""
    if problem := _problem(name):
        raise ArgumentError(f"cannot name a plugin {name!r:.80}: {problem}")


def _problem(name: str) -> str | None:
    if "/" in name or "\\" in name or name in (".", ".."):
        return "that is a path. Give a name such as 'acme', and the folder to put it in with --into"
    if not _FORM.fullmatch(name):
        return "expected a-z first, then a-z or 0-9, with single '-' or '_' between words, such as 'acme-npu'"
    if len(name) > _LONGEST:
        return f"it has {len(name)} characters, expected at most {_LONGEST}"
    taken = _taken_by(canonical(name))
    return f"{taken}. Choose another name" if taken else None


def _taken_by(name: str) -> str | None:
    if keyword.iskeyword(name):
        return "that is a Python keyword"
    if name in RESERVED:
        return "that name is reserved, with a meaning of its own in backend= and prefer="
    if name in FIRST_PARTY:
        return "that is one of kernel-core's own backends"
    if name in plugins():
        return "a backend of that name is installed"
    for part, module in (("folder", name), ("package", package_of(name))):
        if _is_module(module):
            return f"its {part} could shadow the module '{module}'"
    return None


def _is_module(name: str) -> bool:
    if name in sys.stdlib_module_names or name in sys.modules:
        return True
    spec = importlib.util.find_spec(name)  # imports nothing, since the name has no dot
    return spec is not None and spec.origin is not None  # any plain folder on sys.path has a spec, but no origin
