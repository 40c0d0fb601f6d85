"""Running one ONNX operator on torch tensors."""

import os
from functools import lru_cache
from typing import Any

# Official builds send telemetry unless told not to, and calling an op is no consent to that.
os.environ.setdefault("ORT_DISABLE_TELEMETRY", "1")

import onnxruntime  # type: ignore[import-untyped]
import torch
from onnx import TensorProto, helper

_OPSET = 23  # the first with RMSNormalization
_IR_VERSION = 11  # that of the opset; onnx's default may be newer than the runtime reads


def run(operator: str, *inputs: torch.Tensor, **attributes: float) -> torch.Tensor:
    """For an operator whose output is like its first input. The engine reads and writes torch's memory in place."""
    session = _session(operator, len(inputs), **attributes)
    # The binding holds bare pointers, so these tensors must outlive the run.
    wide = [each.float().contiguous() for each in inputs]
    output = torch.empty_like(wide[0], memory_format=torch.contiguous_format)
    binding = session.io_binding()  # one for each call: threads share the session
    for index, each in enumerate(wide):
        binding.bind_input(f"input{index}", "cpu", 0, TensorProto.FLOAT, each.shape, each.data_ptr())
    binding.bind_output("output", "cpu", 0, TensorProto.FLOAT, output.shape, output.data_ptr())
    session.run_with_iobinding(binding)
    return output.to(inputs[0].dtype)


@lru_cache(maxsize=64)
def _session(operator: str, arity: int, **attributes: Any) -> Any:
    """A graph of one node. It states no shapes, so it serves every size and rank."""
    names = [f"input{index}" for index in range(arity)]
    *inputs, output = (helper.make_tensor_value_info(name, TensorProto.FLOAT, None) for name in (*names, "output"))
    graph = helper.make_graph([helper.make_node(operator, names, ["output"], **attributes)], operator, inputs, [output])
    model = helper.make_model(graph, ir_version=_IR_VERSION, opset_imports=[helper.make_opsetid("", _OPSET)])
    options = onnxruntime.SessionOptions()
    # Each session would otherwise start its own pool of threads, to compete with torch's and be lost in a fork.
    options.intra_op_num_threads = 1
    return onnxruntime.InferenceSession(model.SerializeToString(), options, providers=["CPUExecutionProvider"])
