"""Draws the results as one picture. This needs the `plot` extra."""

import math
import warnings
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

from matplotlib.figure import Figure

from mtp_jax.text.inert import inert
from mtp_jax.tools.acceptance.summary import Estimate

Results = Sequence[dict[str, Any]]

# For each acceptance rule: its line style, its marker and its name in the legend.
_STYLES = {
    "coupled": ("-", "o", "coupled (this engine)"),
    "rejection": ("--", "s", "rejection sampling"),
    "greedy_drafts": (":", "^", "greedy drafts"),
}
_MAX_CATEGORIES = 20


def plot(results: Results, title: str, file: Path) -> None:
    """Draw five panels and a legend. Each temperature has a colour, and each rule a line style."""
    ks = sorted({result["k"] for result in results})
    max_k = ks[-1]
    positions = range(1, max_k + 1)
    temperatures = list(dict.fromkeys(result["temperature"] for result in results))
    categories = list(dict.fromkeys(result["category"] for result in results))[:_MAX_CATEGORIES]
    by_key = {(row["category"], row["temperature"], row["k"]): row for row in results}

    figure = Figure(figsize=(13, 7.5), layout="constrained")
    conditional, cumulative, legend, steps, speed_up, by_category = figure.subplots(2, 3).flat
    for index, temperature in enumerate(temperatures):
        colour = f"C{index}"
        overall = [by_key[None, temperature, k] for k in ks]
        at_max_k = overall[-1]
        for rule in _rules_to_draw(at_max_k):
            line, marker, name = _STYLES[rule]
            style = {"color": colour, "linestyle": line, "marker": marker}
            _draw(conditional, positions, at_max_k[rule]["conditional"], **style)
            _draw(cumulative, positions, at_max_k[rule]["cumulative"], **style)
            _draw(steps, ks, [result[rule]["tokens_per_step"] for result in overall], **style)
            legend.plot([], [], label=f"temperature {temperature:g}, {name}", **style)
        _draw(speed_up, ks, [result["speed_up"] for result in overall], color=colour, marker="o")

        offset = 0.1 * (index - (len(temperatures) - 1) / 2)  # Keeps the temperatures apart.
        xs = [column + offset for column in range(len(categories))]
        category_results = [by_key[category, temperature, max_k] for category in categories]
        estimates = [result["coupled"]["tokens_per_step"] for result in category_results]
        _draw(by_category, xs, estimates, color=colour, marker="o", linestyle="")

    position_axis = {"xlabel": f"draft position, at k = {max_k}", "xticks": positions}
    conditional.set(title="Conditional acceptance", **position_axis)
    cumulative.set(title="Cumulative acceptance", **position_axis)
    steps.set(title="Tokens per step", xlabel="k", xticks=ks)
    speed_up.set(title="Measured speed-up of decoding", xlabel="k", xticks=ks)
    speed_up.axhline(1, color="grey", linewidth=0.8)
    names = [inert(category or "all")[:24] for category in categories]
    by_category.set_title(f"Tokens per step by category, at k = {max_k}")
    by_category.set_xlim(-0.5, len(names) - 0.5)
    by_category.set_xticks(range(len(names)), names, rotation=30, ha="right", parse_math=False)
    legend.axis("off")
    legend.legend(loc="center", title="Bars are 95% intervals", frameon=False)
    figure.suptitle(inert(title), parse_math=False)
    with warnings.catch_warnings(action="ignore"):  # It warns of characters that the font lacks.
        figure.savefig(file, dpi=80)


def _rules_to_draw(result: dict[str, Any]) -> Iterator[str]:
    yield "coupled"
    if result["temperature"]:  # In greedy decoding all the rules accept the same drafts.
        yield from (rule for rule in _STYLES if rule != "coupled" and rule in result)


def _draw(axes: Any, xs: Sequence[float], estimates: Sequence[Estimate], **style: Any) -> None:
    """Draw estimates as points, with a vertical bar for each interval."""

    def column(key: str) -> list[float | None]:
        return [math.nan if estimate[key] is None else estimate[key] for estimate in estimates]

    axes.plot(xs, column("value"), markersize=4, **style)
    axes.vlines(xs, column("low"), column("high"), color=style["color"], alpha=0.4)
    axes.grid(alpha=0.25, visible=True)
