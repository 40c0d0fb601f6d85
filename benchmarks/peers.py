"""What the benchmarks beside other runtimes share: their text, their options, their cache and their turns."""

import argparse
import importlib
import json
import os
import statistics
import tempfile
import time
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import asdict
from importlib.metadata import version
from pathlib import Path
from pydoc_data.topics import topics
from typing import Any

from .harness import Contestant, describe_machine, machine, verify

OURS = "kernel-core"
NO_TELEMETRY = {"OPENVINO_TELEMETRY_OPTOUT": "1", "NNCF_CI": "1", "ORT_DISABLE_TELEMETRY": "1"}
TURN_SECONDS = 0.2


def load(module: str) -> Any:
    """A peer's module. Some report to their makers as they are imported, unless told not to."""
    os.environ.update(NO_TELEMETRY)
    try:
        return importlib.import_module(module)
    except ModuleNotFoundError as error:
        raise SystemExit(f"{error}: run `pip install -r requirements-peers.txt`") from error


def versions(*packages: str) -> str:
    return ", ".join(f"{package} {version(package)}" for package in packages)


def paragraphs(names: Iterable[str]) -> list[str]:
    """The prose of these help topics of Python's, in its own order, without headings, code and grammar."""
    blocks = (" ".join(block.split()) for name in names for block in topics[name].split("\n\n"))
    return [block for block in blocks if block[:1].isupper() and block.endswith(".") and block.count(" ") >= 7]


def positive(text: str) -> int:
    if int(text) < 1:
        raise argparse.ArgumentTypeError(f"got {text}; expected 1 or more")
    return int(text)


def parser_for(name: str, description: str | None, models: Iterable[str]) -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(prog=f"python -m benchmarks.{name}", description=description)
    parser.add_argument("--model", nargs="+", choices=list(models), default=list(models))
    parser.add_argument("--turns", type=positive, default=5)
    cache = Path(__file__).parents[1] / "build" / "benchmarks"
    parser.add_argument("--cache", type=Path, default=cache, help="the folder for converted models")
    parser.add_argument("--json", action="store_true")
    return parser


def show(rows: Sequence[Any], as_text: Callable[[Sequence[Any]], str], peers: str, *, as_json: bool) -> None:
    if as_json:
        print(json.dumps({"machine": machine(), "peers": peers, "results": [*map(asdict, rows)]}, indent=2))
    else:
        print(f"{describe_machine()}\n{peers}\n\n{as_text(rows)}")


def converted(cache: Path, model: str, recipe: str, write: Callable[[Path], object]) -> Path:
    """The folder that `write` filled, now or in an earlier run. `recipe` names all that its contents depend on."""
    folder = cache / model.replace("/", "--") / recipe.replace(", ", "-").replace(" ", "-")
    if not folder.exists():
        folder.parent.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(dir=folder.parent) as scratch:  # an interrupted run must not count as done
            (unfinished := Path(scratch, "model")).mkdir()
            write(unfinished)
            unfinished.rename(folder)
    return folder


def wait_until_idle(patience: float = 2.0) -> None:
    """Each runtime has threads of its own, which spin for a while after a call and would slow down the next runtime."""
    deadline = time.perf_counter() + patience
    while time.perf_counter() < deadline:
        used = time.process_time()
        time.sleep(0.02)
        if time.process_time() - used < 0.002:
            return
    raise RuntimeError(f"threads still spin {patience} s after a call; is OMP_WAIT_POLICY set to ACTIVE?")


def race_apart(contestants: Mapping[str, Contestant], turns: int) -> dict[str, float]:
    """Median seconds per call, once all are verified. Unlike in `harness.race`, each turn starts in an idle process."""
    for name, contestant in contestants.items():
        verify(name, contestant)
    names = list(contestants)
    times: dict[str, list[float]] = {name: [] for name in names}
    for turn in range(turns):
        for name in names[turn % len(names) :] + names[: turn % len(names)]:
            wait_until_idle()
            calls: list[float] = []
            while sum(calls) < TURN_SECONDS:
                start = time.perf_counter()
                contestants[name].run()
                calls.append(time.perf_counter() - start)
            times[name].append(statistics.median(calls))
    return {name: statistics.median(seconds) for name, seconds in times.items()}
