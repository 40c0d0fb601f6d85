"""llama.cpp as a peer: a Transformers Llama written as GGUF, quantized and run by llama.cpp's own code.

It needs `gguf` and `llama-cpp-python`, built for this CPU: `make bench-models` installs them.
"""

import ctypes
import importlib
import time
from pathlib import Path
from typing import Any

import numpy as np
import torch

gguf: Any = importlib.import_module("gguf")
llama: Any = importlib.import_module("llama_cpp")

FORMATS = {"int8": "Q8_0", "int4": "Q4_0"}
_SILENT = llama.llama_log_callback(lambda level, text, data: None)
llama.llama_log_set(_SILENT, None)
llama.llama_backend_init()


def describe() -> str:
    features = llama.llama_print_system_info().decode().replace(" = 1 |", "").removeprefix("CPU :").strip()
    return f"llama-cpp-python {llama.__version__} ({features})"


def write_gguf(model: Any, path: Path) -> None:
    """In float32, with no tokenizer: both sides get the same token ids."""
    config = model.config
    writer = gguf.GGUFWriter(path, "llama")
    writer.add_tokenizer_model("none")
    writer.add_vocab_size(config.vocab_size)
    writer.add_context_length(config.max_position_embeddings)
    writer.add_embedding_length(config.hidden_size)
    writer.add_feed_forward_length(config.intermediate_size)
    writer.add_block_count(config.num_hidden_layers)
    writer.add_head_count(config.num_attention_heads)
    writer.add_head_count_kv(config.num_key_value_heads)
    writer.add_layer_norm_rms_eps(config.rms_norm_eps)
    writer.add_rope_freq_base(config.rope_parameters["rope_theta"])
    writer.add_rope_dimension_count(config.head_dim)
    names = gguf.get_tensor_name_map(gguf.MODEL_ARCH.LLAMA, config.num_hidden_layers)
    for name, parameter in model.named_parameters():
        values = parameter.detach().float()
        if name.endswith(("q_proj.weight", "k_proj.weight")):
            # llama.cpp rotates neighbouring features, and Transformers a head's two halves.
            values = values.unflatten(0, (-1, 2, config.head_dim // 2)).transpose(1, 2).flatten(0, 2)
        writer.add_tensor(names.get_name(name, try_suffixes=[".weight"]), values.numpy())
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()


def quantize_gguf(source: Path, width: str) -> Path:
    target = source.with_suffix(f".{FORMATS[width]}.gguf")
    options = llama.llama_model_quantize_default_params()
    options.ftype = getattr(llama, f"LLAMA_FTYPE_MOSTLY_{FORMATS[width]}")
    if llama.llama_model_quantize(bytes(source), bytes(target), ctypes.byref(options)) != 0:
        raise RuntimeError(f"llama.cpp could not quantize {source}")
    return target


class Peer:
    """One model and context, with llama.cpp's default settings and torch's number of threads."""

    def __init__(self, path: Path, sequences: int, length: int) -> None:
        self._model = llama.llama_model_load_from_file(bytes(path), llama.llama_model_default_params())
        if not self._model:
            raise RuntimeError(f"llama.cpp could not load {path}")
        options = llama.llama_context_default_params()
        options.n_ctx = options.n_batch = sequences * -(-length // 256) * 256
        options.n_seq_max = sequences
        options.n_threads = options.n_threads_batch = torch.get_num_threads()
        self._context = llama.llama_init_from_model(self._model, options)
        self._batch = llama.llama_batch_init(options.n_batch, 0, 1)
        self._vocabulary = llama.llama_vocab_n_tokens(llama.llama_model_get_vocab(self._model))

    def close(self) -> None:
        llama.llama_batch_free(self._batch)
        llama.llama_free(self._context)
        llama.llama_model_free(self._model)

    def logits(self, tokens: torch.Tensor) -> torch.Tensor:
        """For every position of one sequence."""
        return torch.from_numpy(self._step([tokens.tolist()], 0, every=True).copy())

    def timed(self, prompts: torch.Tensor, count: int) -> tuple[float, float]:
        """Generates greedily; gives the seconds to the first token, and to the last."""
        rows, position, start, seconds = prompts.tolist(), 0, time.perf_counter(), []
        for _ in range(count):
            tokens = self._step(rows, position).argmax(-1)
            position += len(rows[0])
            rows = tokens[:, None].tolist()
            seconds.append(time.perf_counter() - start)
        return seconds[0], seconds[-1]

    def _step(self, rows: list[list[int]], position: int, *, every: bool = False) -> Any:
        if position == 0:
            llama.llama_memory_clear(llama.llama_get_memory(self._context), False)
        batch, index = self._batch, 0
        for sequence, row in enumerate(rows):
            for offset, token in enumerate(row):
                batch.token[index], batch.pos[index] = token, position + offset
                batch.n_seq_id[index], batch.seq_id[index][0] = 1, sequence
                batch.logits[index] = every or offset == len(row) - 1
                index += 1
        batch.n_tokens = index
        if status := llama.llama_decode(self._context, batch):
            raise RuntimeError(f"llama_decode returned {status}")
        shape = (index if every else len(rows), self._vocabulary)
        return np.ctypeslib.as_array(llama.llama_get_logits(self._context), shape)
