from collections.abc import Callable
from typing import Any

# (op, variant, the CPU features it needs separated by spaces, function), for all that the build compiled.
variants: list[tuple[str, str, str, Callable[..., Any]]]
