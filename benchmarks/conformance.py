"""How long `kernel-core check` takes, from the prompt to the verdict: python -m benchmarks.conformance"""

import argparse
import json
import os
import subprocess
import sys
import tempfile
import time
import tomllib
from pathlib import Path
from typing import Any

from .harness import describe_machine, machine, table

GENERATED = "generated"
ATTENTION = "attention"  # one kernel, for the op with the most cases, in every dtype and with gradients
TARGETS = {GENERATED: 15, ATTENTION: 30, "cpu_simd": 120}  # seconds
_COMMAND = [sys.executable, "-m", "kernel_core"]


def generate_plugin(parent: Path) -> Path:
    """The folder of a new plugin, with the metadata that makes it discovered once that is on the path."""
    subprocess.run([*_COMMAND, "new-plugin", GENERATED, "--into", parent], check=True, stdout=subprocess.DEVNULL)
    folder = parent / GENERATED
    project = tomllib.loads((folder / "pyproject.toml").read_text("utf-8"))["project"]
    package = project["entry-points"]["kernel_core.backends"][GENERATED]
    metadata = folder / f"{package}-{project['version']}.dist-info"
    metadata.mkdir()
    (metadata / "METADATA").write_text(f"Metadata-Version: 2.1\nName: {package}\nVersion: {project['version']}\n")
    (metadata / "entry_points.txt").write_text(f"[kernel_core.backends]\n{GENERATED} = {package}\n")
    return folder


def measure(backend: str) -> dict[str, Any]:
    """A check that does not pass is not timed."""
    with tempfile.TemporaryDirectory() as scratch:
        variables = dict(os.environ)
        if backend == GENERATED:
            paths = [str(generate_plugin(Path(scratch))), variables.get("PYTHONPATH")]
            variables["PYTHONPATH"] = os.pathsep.join(filter(None, paths))
        arguments = ["cpu_ref", "--op", ATTENTION] if backend == ATTENTION else [backend]
        start = time.perf_counter()
        done = subprocess.run([*_COMMAND, "check", *arguments, "--json"], env=variables, stdout=subprocess.PIPE)
        seconds = time.perf_counter() - start
    if done.returncode:
        raise SystemExit(f"`kernel-core check {' '.join(arguments)}` exited with {done.returncode}; run it to see why")
    ran = [each for each in json.loads(done.stdout)["results"] if each["status"] == "passed"]
    return {
        "backend": backend,
        "ops": len({each["op"] for each in ran}),
        "kernels": len(ran),
        "cases": sum(each["cases"] for each in ran),
        "seconds": round(seconds, 1),
        "target": TARGETS.get(backend),
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    about = f"'{GENERATED}' is what new-plugin writes, '{ATTENTION}' the reference's (default: {' '.join(TARGETS)})"
    parser.add_argument("backends", nargs="*", default=list(TARGETS), metavar="BACKEND", help=about)
    parser.add_argument("--json", action="store_true")
    options = parser.parse_args()
    results = [measure(backend) for backend in options.backends]
    if options.json:
        print(json.dumps({"machine": machine(), "results": results}, indent=2))
    else:
        print(describe_machine(), end="\n\n")
        print(table(list(results[0]), [[str(value or "-") for value in each.values()] for each in results]))


if __name__ == "__main__":
    main()
