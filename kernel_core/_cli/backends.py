"""`kernel-core backends`: what is installed, and all else that a bug report needs."""

import argparse
import os
import platform
import sys
from contextlib import redirect_stdout, suppress
from dataclasses import asdict
from typing import Any

import importlib_metadata
import torch
from rich.text import Text

from .._calling.queries import BackendInfo, backends
from .._selection.devices import cpu
from .._tables import Cell
from .._version import __version__
from . import terminal

HELP = "list the backends, with the versions, hardware and settings that a bug report needs"

# Only variables that change which kernel runs, or how: people paste this output in public.
_SETTINGS_PREFIX = "KERNEL_CORE_"
_SETTINGS = (
    "ATEN_CPU_CAPABILITY", "CUDA_VISIBLE_DEVICES", "HIP_VISIBLE_DEVICES", "HSA_OVERRIDE_GFX_VERSION", "MKL_NUM_THREADS",
    "OMP_NUM_THREADS", "ROCR_VISIBLE_DEVICES", "TRITON_INTERPRET",
)  # fmt: skip


def add_arguments(parser: argparse.ArgumentParser) -> None:
    """It takes none of its own."""


def run(options: argparse.Namespace) -> int:
    with redirect_stdout(sys.stderr):  # whatever a plugin prints is no part of the result
        found = backends()
    machine = {
        "versions": _versions(),
        "platform": platform.platform(),
        "cpu": describe_cpu(),
        "accelerators": _accelerators(),
        "environment": _environment(),
    }
    if options.json:
        terminal.print_json({"backends": [asdict(each) for each in found], **machine})
        return 0
    if found:
        terminal.print_table(["backend", "version", "device", "ops"], map(_row, found))
    else:
        terminal.print_prose("No backend is installed. Start with the reference, kernel-core-cpu-ref.")
    terminal.print_text()
    terminal.print_table(None, [(Text(label, "bold"), text) for label, text in _facts(machine)])
    return 0


def _row(backend: BackendInfo) -> list[Cell]:
    state = ", ".join(backend.ops) if backend.available else Text(f"unavailable: {backend.reason}", "yellow")
    return [backend.name, backend.version or "-", backend.device_type or "-", state or "none"]


def _facts(machine: dict[str, Any]) -> list[tuple[str, str]]:
    accelerators = [" ".join(each.values()) for each in machine["accelerators"]]
    return [
        ("versions", ", ".join(f"{name} {version}" for name, version in machine["versions"].items())),
        ("platform", machine["platform"]),
        ("cpu", "{name} ({arch}), {threads} threads".format(**machine["cpu"])),
        ("features", " ".join(machine["cpu"]["features"]) or "none"),
        ("accelerators", "\n".join(accelerators) or "none"),
        ("environment", "\n".join(map("=".join, machine["environment"].items())) or "nothing set"),
    ]


def _versions() -> dict[str, str]:
    versions = {"kernel-core": __version__, "python": platform.python_version(), "torch": str(torch.__version__)}
    versions |= {name: version for name in ("cuda", "hip") if (version := getattr(torch.version, name))}
    # Torch's ROCm builds bring Triton under other names.
    for name in ("numpy", "pluggy", "triton", "triton-rocm", "pytorch-triton-rocm", "transformers"):
        with suppress(importlib_metadata.PackageNotFoundError):
            versions[name] = importlib_metadata.version(name)
    return versions


def describe_cpu() -> dict[str, Any]:
    return {
        "name": str(torch.cpu.get_capabilities().get("cpu_name") or platform.processor() or "unknown"),
        "arch": cpu().arch or platform.machine(),
        "threads": torch.get_num_threads(),
        "features": sorted(cpu().features),
    }


def _accelerators() -> list[dict[str, str]]:
    kind = torch.accelerator.current_accelerator()
    if kind is None:
        return []
    try:
        return [
            describe_accelerator(torch.device(kind.type, index)) for index in range(torch.accelerator.device_count())
        ]
    except (RuntimeError, AssertionError) as error:  # a broken driver is when this report is needed most
        return [{"device": kind.type, "error": f"cannot be queried: {error}"}]


def describe_accelerator(device: torch.device) -> dict[str, str]:
    described = {"device": str(device)}
    module = getattr(torch, device.type, None)
    if module is not None and hasattr(module, "get_device_properties"):
        properties = module.get_device_properties(device)
        described["name"] = str(getattr(properties, "name", "unknown"))
        if device.type == "cuda":
            described["arch"] = (
                properties.gcnArchName if torch.version.hip else f"sm_{properties.major}{properties.minor}"
            )
        if memory := getattr(properties, "total_memory", None):
            described["memory"] = f"{memory / 2**30:.0f} GiB"
    return described


def _environment() -> dict[str, str]:
    return {
        name: os.environ[name] for name in sorted(os.environ) if name.startswith(_SETTINGS_PREFIX) or name in _SETTINGS
    }
