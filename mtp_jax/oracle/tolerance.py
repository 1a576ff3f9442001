"""How far an honest engine's logits may stray, from our own rounding and from a baseline."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
from jaxtyping import Float
from numpy.lib.stride_tricks import sliding_window_view

from mtp_jax.oracle.case import Case
from mtp_jax.oracle.evidence import TILTS

LEAST = 2e-3  # No margin below this counts, whatever the precision.
MIN_BASELINE_TOKENS = 1000
_SAFETY = 2.5
_NEARBY = 16


@dataclass(frozen=True)
class Tolerance:
    """By token. One past `usual` is suspect, and one past `utmost` convicts alone."""

    usual: Float[np.ndarray, " T"]
    utmost: Float[np.ndarray, " T"]
    drift: Float[np.ndarray, " tilts"]  # What an honest token may add to each rival's odds.


def tolerances(cases: Sequence[Case], baseline: Sequence[Case], mixture: bool) -> list[Tolerance]:
    """Two runs measure a token's noise only roughly, so nearby noise and the file's count too."""
    plain = np.concatenate([case.evidence.noise[:, 0] for case in cases])
    typical, high = np.quantile(plain, [0.5, 0.97])
    seen, drift = _from_baseline(baseline) if baseline else (0, np.zeros(len(TILTS)))
    floor = max(LEAST, seen, _SAFETY * typical, _SAFETY / 2 * high)
    result = []
    for case in cases:
        own = case.evidence.noise.max(1)
        nearby = sliding_window_view(np.pad(own, _NEARBY, "symmetric"), 2 * _NEARBY + 1)
        usual = np.maximum(_SAFETY * np.maximum(own, np.median(nearby, 1)), floor)
        # Near-ties between experts compound in more ways than were tried, and a baseline shows
        # little of its own tail.
        rare = max(mixture * max(2 * own.max(), 30 * typical), 2 * seen)
        result.append(Tolerance(usual, np.maximum(usual, rare), drift))
    return result


def _from_baseline(baseline: Sequence[Case]) -> tuple[float, Float[np.ndarray, " tilts"]]:
    margins = np.concatenate([case.margin for case in baseline])
    moved = margins[margins > 0]
    floor = max(1.5 * moved.max(), 12 * moved.mean()) if moved.size else 0
    sampled = [case.evidence.odds for case in baseline if not case.output.greedy]
    if not sampled:
        return floor, np.zeros(len(TILTS))
    ratios = np.exp(np.concatenate(sampled).astype(float))
    mean = ratios.mean(0) + 4 * ratios.std(0) / np.sqrt(len(ratios))
    return floor, np.log(np.maximum(mean, 1))
