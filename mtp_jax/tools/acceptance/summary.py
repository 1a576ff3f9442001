"""From trials to figures, each with a 95% interval from resampling the prompts.

The tokens of one answer are far from independent, so an interval over tokens would be too narrow.
"""

import math
import warnings
from collections import defaultdict
from collections.abc import Sequence
from typing import Any

import numpy as np
from jaxtyping import Float

from mtp_jax.tools.acceptance.measure import Trial
from mtp_jax.tools.acceptance.tally import Tally

Figure = dict[str, float | None]
_RESAMPLES = 1000


def summarise(trials: Sequence[Trial]) -> list[dict[str, Any]]:
    """For each temperature and k: all prompts, with the category null, and then each category."""
    groups = defaultdict(list)
    for category in (False, True):
        for x in trials:
            if not category or x.category is not None:
                groups[x.category if category else None, x.temperature, x.k].append(x)
    return [
        {"category": category, "temperature": temperature, "k": k, **_figures(same)}
        for (category, temperature, k), same in groups.items()
    ]


def _figures(trials: list[Trial]) -> dict[str, Any]:
    tallies = {
        rule: Tally(
            *map(np.stack, zip(*(x for one in trials for x in one.tallies[rule]), strict=True))
        )
        for rule in trials[0].tallies
    }
    tokens = tallies["coupled"].tokens
    seconds = np.array([(x.plain_seconds, x.seconds) for x in trials])
    plain, drafted = (_weights(len(trials)) @ seconds).T
    with warnings.catch_warnings(action="ignore", category=RuntimeWarning):  # 0 of 0 is null.
        rules = {rule: _acceptance(tally) for rule, tally in tallies.items()}
        speed = {"speed_up": _figure(plain / drafted, len(trials))}
        speed["tokens_per_second"] = _number(tokens.sum() / drafted[0])  # type: ignore[assignment]
    return {"prompts": len(tokens), "tokens": int(tokens.sum()), **speed, **rules}


def _acceptance(tally: Tally) -> dict[str, Any]:
    count = len(tally.steps)
    tried, accepted, steps, tokens = (_weights(count) @ x for x in tally)
    conditional = accepted / tried
    # Where no draft got that far because all were rejected, none was accepted.
    cumulative = np.where(tried[:, :1] > 0, np.nan_to_num(conditional).cumprod(1), np.nan)
    return {
        "tokens_per_step": _figure(tokens / steps, count),
        "conditional": [_figure(values, count) for values in conditional.T],
        "cumulative": [_figure(values, count) for values in cumulative.T],
    }


def _weights(count: int) -> Float[np.ndarray, "draws count"]:
    """How often each is drawn: first once each, and then in the resamples."""
    draws = np.random.default_rng(0).multinomial(count, [1 / count] * count, _RESAMPLES)
    return np.vstack([np.ones(count), draws])


def _figure(values: Float[np.ndarray, " draws"], count: int) -> Figure:
    low, high = np.nanpercentile(values[1:], [2.5, 97.5]) if count > 1 else (math.nan, math.nan)
    return {"value": _number(values[0]), "low": _number(low), "high": _number(high)}


def _number(value: Any) -> float | None:
    return float(value) if math.isfinite(value) else None
