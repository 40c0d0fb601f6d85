import pytest
import torch
from torch import nn

import kernel_core as kc


@pytest.fixture(autouse=True)
def _without_gradients():
    with torch.no_grad():
        yield


class Stack(nn.Module):
    """One layer in a list, so that `kernelize` records it."""

    def __init__(self, code):
        super().__init__()
        layer = type("Layer", (nn.Module,), {"forward": code})()
        torch.manual_seed(0)
        layer.linear, layer.factor, layer.seen = nn.Linear(4, 4), 2, []
        self.layers = nn.ModuleList([layer])

    def forward(self, *args, **kwargs):
        return self.layers[0](*args, **kwargs)

    def status(self):
        report = kc.report(self)
        (detail,) = [each.detail for each in (*report.replaced, *report.left) if each.kind == "layer"]
        return detail


@pytest.fixture(scope="session")
def twins():
    """A stock and a kernelized model, of one layer with this `forward`."""
    return lambda code: (Stack(code), kc.kernelize(Stack(code)))
