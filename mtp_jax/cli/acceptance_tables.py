"""The tables that `mtp-jax acceptance` prints."""

from typing import Any

from mtp_jax.cli.terminal import console, show_table
from mtp_jax.text.inert import inert
from mtp_jax.tools.acceptance.summary import Estimate

_OTHER_RULES = {"rejection": "rejection sampling", "greedy_drafts": "greedy drafts"}


def show_comparison(drafters: list[dict[str, Any]]) -> None:
    """Show every drafter over all prompts, and how it differs from the first."""
    rows = []
    for drafter in drafters:
        gains = {
            (one["temperature"], one["k"]): _with_interval(one["tokens_per_step"])
            for one in drafter["differences"]
            if one["category"] is None
        }
        for result in drafter["results"]:
            if result["category"] is None:
                cost = result.get("cost_of_coupling")
                row = [drafter["drafter"], f"{result['temperature']:g}", result["k"]]
                row.append(_with_interval(result["coupled"]["tokens_per_step"]))
                row.append(gains.get((result["temperature"], result["k"]), "-"))
                row.append(_with_interval(result["speed_up"]))
                row.append(f"{result['tokens_per_second'] or 0:,.0f}")
                rows.append([*row, _with_interval(cost, ".1%") if cost else "-"])
    headings = ["drafter", "temp.", "k", "tokens per step", "less the first's", "speed-up"]
    show_table([*headings, "tokens/s", "cost of coupling"], rows)
    console().print(
        "All drafters wrote the same text, and differences are paired by prompt. The cost of "
        "coupling is the share of tokens per step that is lost against rejection sampling."
    )


def show_results(title: str, results: list[dict[str, Any]]) -> None:
    other_rules = {rule: name for rule, name in _OTHER_RULES.items() if rule in results[0]}
    console().print(inert(title))
    _show_tokens_per_step(results, other_rules)
    _show_acceptance(results, other_rules)
    notes = [
        "Conditional acceptance is the rate at which a draft was accepted, given that all earlier "
        "drafts of its step were. Cumulative acceptance is the rate at which it and all earlier "
        "drafts were accepted.",
        "The speed-up compares the time of decoding with the same run without drafts. "
        "The ranges in brackets are 95% intervals.",
    ]
    if other_rules:
        notes.append(
            "The last two columns show what those rules would give on the same text: tokens per "
            "step in the first table, and conditional acceptance in the second."
        )
    console().print("\n".join(notes))


def _show_tokens_per_step(results: list[dict[str, Any]], other_rules: dict[str, str]) -> None:
    rows = []
    for result in results:
        row = [
            result["category"] or "all",
            f"{result['temperature']:g}",
            result["k"],
            _with_interval(result["coupled"]["tokens_per_step"]),
            _with_interval(result["speed_up"]),
        ]
        row += [_value(result[rule]["tokens_per_step"]) for rule in other_rules]
        rows.append(row)
    headings = ["category", "temp.", "k", "tokens per step", "speed-up", *other_rules.values()]
    show_table(headings, rows)


def _show_acceptance(results: list[dict[str, Any]], other_rules: dict[str, str]) -> None:
    """Show the acceptance at each draft position, over all prompts and for the largest k."""
    max_k = max(result["k"] for result in results)
    rows = []
    for result in results:
        if result["category"] is not None or result["k"] != max_k:
            continue
        for position in range(max_k):
            row = [
                f"{result['temperature']:g}",
                position + 1,
                _with_interval(result["coupled"]["conditional"][position]),
                _with_interval(result["coupled"]["cumulative"][position]),
            ]
            row += [_value(result[rule]["conditional"][position]) for rule in other_rules]
            rows.append(row)
    show_table(["temp.", "position", "conditional", "cumulative", *other_rules.values()], rows)


def _value(estimate: Estimate, form: str = ".2f") -> str:
    return "-" if estimate["value"] is None else format(estimate["value"], form)


def _with_interval(estimate: Estimate, form: str = ".2f") -> str:
    low, high = estimate["low"], estimate["high"]
    if estimate["value"] is None or low is None:
        return _value(estimate, form)
    return f"{_value(estimate, form)} ({low:{form}}{' to ' if low < 0 else '-'}{high:{form}})"
