"""Incremental builds of the kernels for the tests' modes, and the tools that they need."""

import fcntl
import os
import re
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

from ..natives import op_of

ROOT = Path(__file__).parents[2]
SOURCES = {
    path: op_of(re.search(r'KC_KERNEL\(\s*"([^"]+)"', path.read_text())[1]) for path in ROOT.glob("csrc/kernels/*.cpp")
}
ARM_COMPILER = "aarch64-linux-gnu-g++"
PACKAGES = {
    "cmake": "cmake",
    "g++": "g++",
    ARM_COMPILER: "g++-aarch64-linux-gnu",
    "qemu-aarch64": "qemu-user",
    "qemu-x86_64": "qemu-user",
    "/usr/include/simde": "libsimde-dev",
}


def require(*tools):
    for tool in tools:
        if not (os.path.exists(tool) if os.path.isabs(tool) else shutil.which(tool)):
            give_up = pytest.fail if os.environ.get("KC_REQUIRE_EMULATORS") else pytest.skip
            give_up(f"{tool} is not installed (Debian: {PACKAGES[tool]})")


def run(*command):
    done = subprocess.run(command, capture_output=True, text=True, check=False)
    if done.returncode:
        pytest.fail(f"{command[0]} failed:\n{(done.stdout + done.stderr)[-6000:]}", pytrace=False)
    return done.stdout


def build(mode, ops, target, *, compiler="g++", **settings):
    """Compiles these ops' kernels, and copies the binary to `target`, out of reach of another test's build."""
    require("cmake", compiler)
    folder = ROOT / "build/emulated" / mode
    folder.mkdir(parents=True, exist_ok=True)
    kernels = ";".join(sorted(str(path) for path, op in SOURCES.items() if op in ops))
    settings |= dict(MODE=mode, KERNELS=kernels, CMAKE_CXX_COMPILER=compiler, Python_EXECUTABLE=sys.executable)
    with open(folder / "lock", "w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        run("cmake", "-S", Path(__file__).parent, "-B", folder, *(f"-D{k}={v}" for k, v in settings.items()))
        run("cmake", "--build", folder, "--parallel", str(min(8, len(os.sched_getaffinity(0)))))
        return shutil.copy(folder / "binary", target)
