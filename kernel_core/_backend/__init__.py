"""`torch.compile(model, backend="kernel_core")`: the matcher on Dynamo's graph, and Inductor for the rest."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import fx

from .._torch import ORDINARY_TYPES, forward_ad_active, inductor
from .reading import Symbols
from .stretches import matched_stretches
from .writing import rewrite


def compile_graph(
    module: fx.GraphModule, inputs: Sequence[Any], mode: str | None = None, options: dict[str, Any] | None = None
) -> Callable[..., Any]:
    """`mode` and `options` are Inductor's."""
    tensors = [each for each in inputs if isinstance(each, torch.Tensor)]
    # A subclass has its own ways to compute, and an opaque op would lose a tangent.
    has_tangents = forward_ad_active() or any("dual_level" in str(each.target) for each in module.graph.nodes)
    if not has_tangents and all(type(each) in ORDINARY_TYPES for each in tensors):
        symbols = Symbols(module.graph)
        rewrite(module, matched_stretches(module.graph, symbols), symbols)
    compiler = inductor({each.device.type for each in tensors} or {"cpu"}, mode, options)
    return module.forward if compiler is None else compiler(module, inputs)
