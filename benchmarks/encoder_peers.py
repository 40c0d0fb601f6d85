"""A BERT in int8 on ONNX Runtime and on OpenVINO, each prepared as its makers advise, for any batch and length."""

import contextlib
import sys
import warnings
from collections.abc import Callable, Mapping
from pathlib import Path
from pydoc_data.topics import topics
from typing import Any

import torch
from transformers import AutoModel, AutoTokenizer

from .peers import converted, load, paragraphs, versions
from .quantizing import TOPICS

Batch = Mapping[str, torch.Tensor]
Encoder = Callable[[Batch], torch.Tensor]  # gives the last hidden states

INPUTS = ["input_ids", "attention_mask", "token_type_ids"]
CALIBRATION_PASSAGES = 300  # NNCF's default


class _HiddenStates(torch.nn.Module):
    def __init__(self, name: str, attention: str) -> None:
        super().__init__()
        self.model = AutoModel.from_pretrained(name, dtype=torch.float32, attn_implementation=attention)
        self.eval()

    def forward(self, input_ids: torch.Tensor, attention_mask: torch.Tensor, token_type_ids: torch.Tensor) -> Any:
        return self.model(input_ids, attention_mask=attention_mask, token_type_ids=token_type_ids).last_hidden_state


def _example(name: str) -> tuple[torch.Tensor, ...]:
    """It has padding, or tracing would leave the mask out."""
    batch = AutoTokenizer.from_pretrained(name)(["one", "one and another"], padding=True, return_tensors="pt")
    return tuple(batch[key] for key in INPUTS)


def _arrays(batch: Batch) -> dict[str, Any]:
    return {key: batch[key].numpy() for key in INPUTS}


def _saturates() -> bool:
    """Without VNNI, x86 adds pairs of int8 products in 16 bits, and ONNX Runtime's BERT is noise with 8-bit weights."""
    has = torch.cpu.get_capabilities()
    return bool(has.get("avx2")) and not (has.get("avx512_vnni") or has.get("avx_vnni"))


def write_onnx(name: str, folder: Path) -> None:
    """Dynamic int8 with a scale for each channel, after the transformer optimizer's fusions."""
    model, floats = _HiddenStates(name, "eager"), folder / "float32.onnx"  # the optimizer cannot fuse sdpa's graph
    axes = {key: {0: "batch", 1: "length"} for key in (*INPUTS, "hidden")}
    with warnings.catch_warnings(action="ignore"):
        torch.onnx.export(
            model, _example(name), floats, input_names=INPUTS, output_names=["hidden"], dynamic_axes=axes, dynamo=False
        )
    config = model.model.config
    optimizer = load("onnxruntime.transformers.optimizer")
    fused = optimizer.optimize_model(str(floats), "bert", config.num_attention_heads, config.hidden_size)
    if (count := fused.get_fused_operator_statistics()["Attention"]) != config.num_hidden_layers:
        raise RuntimeError(
            f"ONNX Runtime fused {count} of {config.num_hidden_layers} attentions: it is not at its best"
        )
    fused.save_model_to_file(str(floats))
    load("onnxruntime.quantization").quantize_dynamic(
        floats,
        folder / "int8.onnx",
        op_types_to_quantize=["MatMul", "Attention"],  # rounded embeddings would add error and no speed
        per_channel=True,
        reduce_range=_saturates(),
        extra_options={"DefaultTensorType": load("onnx").TensorProto.FLOAT},
    )
    floats.unlink()


def onnx_runtime(name: str, cache: Path) -> Encoder:
    ort = load("onnxruntime")
    recipe = f"{versions('onnxruntime')}, {8 - _saturates()} bits"
    folder = converted(cache, name, recipe, lambda folder: write_onnx(name, folder))
    options = ort.SessionOptions()
    options.intra_op_num_threads = torch.get_num_threads()
    options.add_session_config_entry("session.force_spinning_stop", "1")
    session = ort.InferenceSession(folder / "int8.onnx", options, providers=["CPUExecutionProvider"])
    return lambda batch: torch.from_numpy(session.run(None, _arrays(batch))[0])


def write_openvino(name: str, folder: Path) -> None:
    """NNCF's static int8 for transformers, with SmoothQuant, calibrated on help topics that are not measured."""
    ov, nncf = load("openvino"), load("nncf")
    with warnings.catch_warnings(action="ignore"):
        shapes = [(key, [-1, -1], ov.Type.i64) for key in INPUTS]
        model = ov.convert_model(_HiddenStates(name, "sdpa"), example_input=_example(name), input=shapes)
    measured = set(paragraphs(TOPICS))  # some topics repeat parts of others
    others = [text for text in dict.fromkeys(paragraphs(topics)) if text not in measured]
    texts = others[:: len(others) // CALIBRATION_PASSAGES][:CALIBRATION_PASSAGES]
    tokenizer = AutoTokenizer.from_pretrained(name)
    samples = [_arrays(tokenizer(text, truncation=True, max_length=256, return_tensors="pt")) for text in texts]
    with contextlib.redirect_stdout(sys.stderr):  # its progress bars
        quantized = nncf.quantize(
            model,
            nncf.Dataset(samples),
            model_type=nncf.ModelType.TRANSFORMER,
            subset_size=len(samples),
            # Even without VNNI, 7-bit weights only add error here: 29% against 17% on BERT.
            advanced_parameters=nncf.AdvancedQuantizationParameters(overflow_fix=nncf.OverflowFix.DISABLE),
        )
    ov.save_model(quantized, folder / "int8.xml", compress_to_fp16=False)


def openvino(name: str, cache: Path) -> Encoder:
    ov = load("openvino")
    recipe = f"{versions('openvino', 'nncf')}, 8 bits"
    folder = converted(cache, name, recipe, lambda folder: write_openvino(name, folder))
    options = {"PERFORMANCE_HINT": "LATENCY", "INFERENCE_NUM_THREADS": torch.get_num_threads()}
    request = ov.Core().compile_model(folder / "int8.xml", "CPU", options).create_infer_request()
    return lambda batch: torch.from_numpy(request.infer(_arrays(batch), share_inputs=True)[0])


PEERS = {"ONNX Runtime": onnx_runtime, "OpenVINO": openvino}
