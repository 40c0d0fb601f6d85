from functools import wraps

import pytest

import kernel_core as kc


@pytest.fixture(autouse=True)
def _only_planted_kernels(_process_settings):
    """The native kernels would join every contest, and differ from one machine to the next."""
    kc.configure(disable=["cpu_simd"])


@pytest.fixture
def path(tmp_path):
    return tmp_path / "profile.json"


@pytest.fixture
def softmax():
    """Makes a softmax kernel: `softmax("name", fn=..., priority=...)`."""
    return lambda name="k", fn=lambda x: x.softmax(-1), **limits: kc.Kernel("softmax", fn, name=name, **limits)


@pytest.fixture
def pin(path):
    """Saves a trace of a function to `path`."""

    def save(fn, *args, **kwargs):
        with kc.trace() as trace:
            fn(*args, **kwargs)
        trace.save(path)

    return save


@pytest.fixture
def costing(monkeypatch):
    """`costing(seconds, fn)` takes that long on the tuner's clock, which nothing else moves but its own reading."""
    now = [0.0]

    def clock():
        now[0] += 0.00201  # a turn, and more than rounding can take off it, so that every turn is one call
        return now[0]

    monkeypatch.setattr("kernel_core._measure.timing.perf_counter", clock)
    monkeypatch.setattr("kernel_core._measure.tuning.tune.monotonic", lambda: now[0])

    def wrap(seconds, fn=lambda x: x.softmax(-1)):
        @wraps(fn)
        def run(*args, **kwargs):
            now[0] += seconds() if callable(seconds) else seconds
            return fn(*args, **kwargs)

        return run

    return wrap
