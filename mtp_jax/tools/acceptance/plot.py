"""The figures as one picture. Needs the `plot` extra."""

import math
import warnings
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from matplotlib.figure import Figure

from mtp_jax.text.inert import inert

_STYLES = {
    "coupled": ("-", "o", "coupled (this engine)"),
    "rejection": ("--", "s", "rejection sampling"),
    "greedy_drafts": (":", "^", "greedy drafts"),
}
_MOST_CATEGORIES = 20


def plot(results: Sequence[dict[str, Any]], title: str, file: Path) -> None:
    k = max(x["k"] for x in results)
    overall = [x for x in results if x["category"] is None]
    categories = list(dict.fromkeys(x["category"] for x in results))[:_MOST_CATEGORIES]
    figure = Figure(figsize=(13, 7.5), layout="constrained")
    conditional, cumulative, legend, steps, speed, kinds = figure.subplots(2, 3).flat
    temperatures = list(dict.fromkeys(x["temperature"] for x in overall))
    for index, temperature in enumerate(temperatures):
        same = [x for x in overall if x["temperature"] == temperature]
        ks = [x["k"] for x in same]
        colour = f"C{index}"
        for rule, (line, marker, name) in _STYLES.items():
            if rule in same[-1] and (temperature or rule == "coupled"):  # Greedy, all are one.
                style = {"color": colour, "linestyle": line, "marker": marker}
                _draw(conditional, range(1, k + 1), same[-1][rule]["conditional"], **style)
                _draw(cumulative, range(1, k + 1), same[-1][rule]["cumulative"], **style)
                _draw(steps, ks, [x[rule]["tokens_per_step"] for x in same], **style)
                legend.plot([], [], label=f"temperature {temperature:g}, {name}", **style)
        _draw(speed, ks, [x["speed_up"] for x in same], color=colour, marker="o")
        deepest = {
            x["category"]: x for x in results if (x["temperature"], x["k"]) == (temperature, k)
        }
        places = [at + 0.1 * (index - (len(temperatures) - 1) / 2) for at in range(len(categories))]
        values = [deepest[name]["coupled"]["tokens_per_step"] for name in categories]
        _draw(kinds, places, values, color=colour, marker="o", linestyle="")

    for axes, heading in (
        (conditional, "Accepted, given all drafts before"),
        (cumulative, "Accepted with all drafts before"),
    ):
        axes.set(title=heading, xlabel=f"draft position, at k = {k}", xticks=range(1, k + 1))
    steps.set(title="Tokens per step", xlabel="k", xticks=ks)
    speed.set(title="Measured speed-up of decoding", xlabel="k", xticks=ks)
    speed.axhline(1, color="grey", linewidth=0.8)
    kinds.set(title=f"Tokens per step by category, at k = {k}", xlim=(-0.5, len(categories) - 0.5))
    names = [inert(name or "all")[:24] for name in categories]
    kinds.set_xticks(range(len(names)), names, rotation=30, ha="right", parse_math=False)
    legend.axis("off")
    legend.legend(loc="center", title="Bars are 95% intervals", frameon=False)
    figure.suptitle(inert(title), parse_math=False)
    with warnings.catch_warnings(action="ignore"):  # Of characters that the font lacks.
        figure.savefig(file, dpi=80)


def _draw(
    axes: Any, places: Sequence[float], figures: Sequence[dict[str, Any]], **style: Any
) -> None:
    values, lows, highs = (
        [math.nan if x[key] is None else x[key] for x in figures]
        for key in ("value", "low", "high")
    )
    axes.plot(places, values, markersize=4, **style)
    axes.vlines(places, lows, highs, color=style["color"], alpha=0.4)
    axes.grid(alpha=0.25, visible=True)
