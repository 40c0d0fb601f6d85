"""The chart of each op's speed beside eager torch."""

from collections.abc import Sequence
from fractions import Fraction
from pathlib import Path
from statistics import geometric_mean

from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.lines import Line2D
from matplotlib.patches import Patch
from matplotlib.ticker import NullLocator

from .measuring import Result

_COLOURS = {"float32": "#2a6fb0", "bfloat16": "#e69a3c", "int8": "#5aa469"}
_BAR = 0.3  # of the distance between ops


def draw(results: Sequence[Result], mean: float, machine: str, path: Path) -> None:
    ops = list(dict.fromkeys(result.op for result in results))
    figure = Figure(figsize=(10, 1.8 + 0.5 * len(ops)), layout="constrained")
    panels = figure.subplots(1, 2, sharex=True, sharey=True)
    for axes, phase, title in zip(panels, ("decode", "prefill"), ("Decoding: 1 token", "Prefill"), strict=True):
        axes.set_title(title, loc="left", fontsize=11)
        for row, op in enumerate(ops):
            _draw_op(axes, row, [result for result in results if (result.op, result.phase) == (op, phase)])
        axes.axvline(1, color="black", linewidth=0.8)
        axes.set_xscale("log")
        axes.set_xlabel("speed, with the fastest eager route as 1")
        axes.grid(axis="x", color="0.9")
        axes.set_axisbelow(True)
        axes.tick_params(axis="y", length=0)
        axes.spines[["top", "right", "left"]].set_visible(False)
    low, high = panels[0].get_xlim()
    ticks = [2.0**power for power in range(-6, 9) if low <= 2.0**power <= 1.3 * high]
    panels[0].set_xlim(min(low, 0.9), 1.3 * high)
    panels[0].set_xticks(ticks, [f"{Fraction(tick)}x" for tick in ticks])
    panels[0].xaxis.set_minor_locator(NullLocator())
    panels[0].set_yticks(range(len(ops)), ops)
    panels[0].set_ylim(len(ops) - 0.4, -0.6)
    bars = [Patch(color=colour, label=f"kc.ops, {dtype}") for dtype, colour in _COLOURS.items()]
    dot = Line2D([], [], color="black", marker="o", markersize=3.5, linestyle="", label="torch.compile")
    figure.legend(handles=[*bars, dot], loc="outside lower center", ncols=4, frameon=False)
    figure.suptitle(f"kc.ops is {mean:.2f}x eager torch (geometric mean)\n{machine}", fontsize=11)
    figure.savefig(path, dpi=120)


def _draw_op(axes: Axes, row: int, results: Sequence[Result]) -> None:
    """A bar for each dtype: the geometric mean of its cases."""
    dtypes = [dtype for dtype in _COLOURS if any(result.dtype == dtype for result in results)]
    for index, dtype in enumerate(dtypes):
        cases = [result for result in results if result.dtype == dtype]
        y = row + (index - (len(dtypes) - 1) / 2) * _BAR
        speed = geometric_mean(result.speedup() for result in cases)
        axes.barh(y, speed - 1, 0.9 * _BAR, left=1, color=_COLOURS[dtype])
        end = max(speed, 1)
        if all("compile" in result.microseconds for result in cases):
            compiled = speed / geometric_mean(result.speedup("compile") for result in cases)
            axes.plot(compiled, y, "o", color="black", markersize=3.5)
            end = max(end, compiled)
        axes.annotate(f"{speed:.1f}x", (end, y), (4, 0), textcoords="offset points", va="center", fontsize=8)
