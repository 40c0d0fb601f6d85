"""The public API beside its snapshot. A released line may gain optional parameters at its end, and never goes.

After adding to the API, run `python -m tests.test_public_api` to write the snapshot again.
"""

import argparse
import dataclasses
import importlib
import inspect
import re
from pathlib import Path

from kernel_core import _cli
from kernel_core._measure.tuning.report import Tuning, TuningResult
from kernel_core._plugins import hooks

SNAPSHOT = Path(__file__).with_name("public_api.txt")
ROOT = Path(__file__).parents[1]
MODULES = ("kernel_core", "kernel_core.ops", "kernel_core.testing", "kernel_core.hf_quantizer")
# Only the core makes these, so their constructors are not promised.
RESULTS = ("BackendInfo", "Candidate", "Explanation", "Report", "TuningResult", "Trace", "TraceRecord", "Tuning")


def parameters(fn):
    signature = inspect.signature(fn)
    bare = [each.replace(annotation=each.empty) for each in signature.parameters.values() if each.name != "self"]
    text = str(signature.replace(parameters=bare, return_annotation=signature.empty))
    return re.sub("<object object at .*?>", "...", text)


def members(name, kind):
    if issubclass(kind, BaseException):
        yield f"{name}: {', '.join(base.__name__ for base in kind.__bases__)}"
        return
    if kind.__name__ == "Op":  # the rest of a contract is the core's own
        yield from (f"{name}.name", f"{name}.mutates")
        return
    yield name + ("" if kind.__name__ in RESULTS else parameters(kind))
    fields = {each.name for each in dataclasses.fields(kind)} if dataclasses.is_dataclass(kind) else set()
    for member in sorted(each for each in fields | set(vars(kind)) if not each.startswith("_")):
        value = getattr(kind, member, None)
        yield f"{name}.{member}" + (parameters(value) if member not in fields and inspect.isroutine(value) else "")


def lines():
    for module in map(importlib.import_module, MODULES):
        for short in module.__all__:
            name, value = f"{module.__name__}.{short}", getattr(module, short)
            if inspect.isclass(value):
                yield from members(name, value)
            else:
                yield name + (parameters(value) if inspect.isfunction(value) else "")
    yield from (*members("tune()", Tuning), *members("tune().results[i]", TuningResult))
    for name, hook in inspect.getmembers(hooks, inspect.isfunction):
        yield f"hook {name}{parameters(hook)}"
    for command, module in _cli.COMMANDS.items():
        parser = argparse.ArgumentParser(add_help=False)
        module.add_arguments(parser)
        for action in parser._actions:
            yield f"kernel-core {command} {'/'.join(action.option_strings) or action.dest.upper()}"
    manual = "".join(page.read_text(encoding="utf-8") for page in ROOT.glob("docs/*.md"))
    yield from sorted(set(re.findall(r"KERNEL_CORE_[A-Z_]+", manual)))


def test_the_public_api_is_the_snapshots():
    assert list(lines()) == SNAPSHOT.read_text(encoding="utf-8").splitlines()


if __name__ == "__main__":
    SNAPSHOT.write_text("".join(f"{line}\n" for line in lines()), encoding="utf-8")
