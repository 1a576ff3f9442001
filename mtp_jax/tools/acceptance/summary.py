"""Turns trials into estimates, each with a 95% bootstrap interval.

The bootstrap resamples prompts, or for the speed-up whole batches. The tokens of one output are far
from independent, so resampling tokens would give intervals that are too narrow.
"""

import math
import warnings
from collections import defaultdict
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
from jaxtyping import Float

from mtp_jax.tools.acceptance.counts import DraftCounts
from mtp_jax.tools.acceptance.measure import Trial

Estimate = dict[str, float | None]
"""A `value`, and the `low` and `high` ends of its interval. Each is None if it is undefined."""

_RESAMPLES = 1000


def summarise(trials: Sequence[Trial]) -> list[dict[str, Any]]:
    """Return a result for each temperature and k: first over all prompts, then by category.

    A result over all prompts has the category None.
    """
    return [about | _summarise_group(group) for about, group in _groups(trials).values()]


def differences(trials: Sequence[Trial], reference: Sequence[Trial]) -> list[dict[str, Any]]:
    """How many more tokens a step one drafter gives than another, wherever both were measured.

    Both are resampled on the same prompts, so the prompts' own difficulty cancels out.
    """
    theirs = _groups(reference)
    results = []
    for key, (about, group) in _groups(trials).items():
        if key not in theirs:
            continue
        _, other = theirs[key]
        if [one.outputs for one in group] != [one.outputs for one in other]:
            warnings.warn(
                "the output changed with the drafter; run `mtp-jax doctor` to see why", stacklevel=2
            )
        own, base = (_stacked_counts(one, "coupled") for one in (group, other))
        with warnings.catch_warnings(action="ignore", category=RuntimeWarning):
            gain = _estimate(_tokens_per_step(own) - _tokens_per_step(base), len(own.steps))
        results.append(about | {"tokens_per_step": gain})
    return results


def rows_by_prompt(trials: Sequence[Trial]) -> Iterator[dict[str, Any]]:
    """The counts behind the estimates. Those of the other rules are expectations."""
    for trial in trials:
        for index, name in enumerate(trial.ids):
            row = {"id": name, "category": trial.category, "temperature": trial.temperature}
            row |= {"k": trial.k, "tokens": int(trial.counts["coupled"][index].tokens)}
            for rule, each in trial.counts.items():
                fields = "steps", "tried", "accepted"
                row[rule] = {field: getattr(each[index], field).tolist() for field in fields}
            yield row


def _groups(trials: Sequence[Trial]) -> dict[Any, tuple[dict[str, Any], list[Trial]]]:
    groups: dict[tuple[str | None, float, int], list[Trial]] = defaultdict(list)
    for trial in trials:
        groups[None, trial.temperature, trial.k].append(trial)
    for trial in trials:
        if trial.category is not None:
            groups[trial.category, trial.temperature, trial.k].append(trial)
    names = "category", "temperature", "k"
    return {key: (dict(zip(names, key, strict=True)), group) for key, group in groups.items()}


def _tokens_per_step(counts: DraftCounts) -> Float[np.ndarray, " resamples"]:
    weights = _bootstrap_weights(len(counts.steps))
    return (weights @ counts.tokens) / (weights @ counts.steps)


def _summarise_group(trials: list[Trial]) -> dict[str, Any]:
    counts = {rule: _stacked_counts(trials, rule) for rule in trials[0].counts}
    tokens = counts["coupled"].tokens
    timings = np.array([(trial.baseline_seconds, trial.seconds) for trial in trials])
    baseline_seconds, seconds = (_bootstrap_weights(len(trials)) @ timings).T
    # A ratio of 0 to 0 is NaN, which is reported as None.
    with warnings.catch_warnings(action="ignore", category=RuntimeWarning):
        result = {
            "prompts": len(tokens),
            "tokens": int(tokens.sum()),
            "speed_up": _estimate(baseline_seconds / seconds, len(trials)),
            "tokens_per_second": _finite_or_none(tokens.sum() / seconds[0]),
        }
        for rule, rule_counts in counts.items():
            result[rule] = _acceptance(rule_counts)
        if "rejection" in counts:
            kept = _tokens_per_step(counts["coupled"]) / _tokens_per_step(counts["rejection"])
            result["cost_of_coupling"] = _estimate(1 - kept, len(tokens))
    return result


def _stacked_counts(trials: list[Trial], rule: str) -> DraftCounts:
    """Return the counts of all the trials' prompts along a leading axis."""
    per_prompt = [counts for trial in trials for counts in trial.counts[rule]]
    fields = zip(*per_prompt, strict=True)
    return DraftCounts(*(np.stack(field) for field in fields))


def _acceptance(counts: DraftCounts) -> dict[str, Any]:
    prompts = len(counts.steps)
    weights = _bootstrap_weights(prompts)
    tried, accepted = (weights @ field for field in (counts.tried, counts.accepted))
    conditional = accepted / tried
    # If no step reached a position because earlier drafts were rejected, its cumulative rate is 0.
    cumulative = np.where(tried[:, :1] > 0, np.nan_to_num(conditional).cumprod(1), np.nan)
    return {
        "tokens_per_step": _estimate(_tokens_per_step(counts), prompts),
        "conditional": [_estimate(values, prompts) for values in conditional.T],
        "cumulative": [_estimate(values, prompts) for values in cumulative.T],
    }


def _bootstrap_weights(count: int) -> Float[np.ndarray, "resamples count"]:
    """Return how often each item is in each resample. Row 0 is the data itself: each item once."""
    resamples = np.random.default_rng(0).multinomial(count, [1 / count] * count, _RESAMPLES)
    return np.vstack([np.ones(count), resamples])


def _estimate(values: Float[np.ndarray, " resamples"], count: int) -> Estimate:
    """`values` holds a statistic for each row of `_bootstrap_weights(count)`."""
    if count > 1:
        low, high = np.nanpercentile(values[1:], [2.5, 97.5])
    else:
        low = high = math.nan
    return {
        "value": _finite_or_none(values[0]),
        "low": _finite_or_none(low),
        "high": _finite_or_none(high),
    }


def _finite_or_none(value: Any) -> float | None:
    return float(value) if math.isfinite(value) else None
