"""How large a margin a correct engine may show, going by simulated rounding and by a baseline."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
from jaxtyping import Float
from numpy.lib.stride_tricks import sliding_window_view

from mtp_jax.oracle.evidence import TILTS
from mtp_jax.oracle.scored_output import MIN_TOLERANCE, ScoredOutput

MIN_BASELINE_TOKENS = 1000
_SAFETY_FACTOR = 2.5
_WINDOW_RADIUS = 16


@dataclass(frozen=True)
class Tolerance:
    """The limits for one output."""

    soft: Float[np.ndarray, " T"]  # Several larger margins close together prove corruption.
    hard: Float[np.ndarray, " T"]  # A single larger margin proves it.
    # What each token of a correct engine may add to each log-likelihood ratio, on average.
    drift: Float[np.ndarray, " tilts"]


def tolerances(
    outputs: Sequence[ScoredOutput], baseline: Sequence[ScoredOutput], is_moe: bool
) -> list[Tolerance]:
    """Return the limits for each output.

    Two simulated runs measure the noise at a token only roughly. So the noise at nearby tokens, and
    the typical noise of all the outputs, each set a floor under a token's tolerance.
    """
    if not outputs:
        return []
    plain_noise = np.concatenate([scored.evidence.noise[:, 0] for scored in outputs])
    typical, high = np.quantile(plain_noise, [0.5, 0.97])
    baseline_floor = _baseline_floor(baseline)
    drift = _baseline_drift(baseline)
    floor = max(MIN_TOLERANCE, baseline_floor, _SAFETY_FACTOR * typical, _SAFETY_FACTOR / 2 * high)

    result = []
    for scored in outputs:
        noise = scored.evidence.noise.max(1)
        padded = np.pad(noise, _WINDOW_RADIUS, "symmetric")
        nearby = np.median(sliding_window_view(padded, 2 * _WINDOW_RADIUS + 1), 1)
        soft = np.maximum(_SAFETY_FACTOR * np.maximum(noise, nearby), floor)
        # Rare margins are larger than those: near-ties between experts compound in more ways than
        # were simulated, and a short baseline shows little of its own tail.
        routing_floor = max(2 * noise.max(), 30 * typical) if is_moe else 0
        hard = np.maximum(soft, max(routing_floor, 2 * baseline_floor))
        result.append(Tolerance(soft, hard, drift))
    return result


def _baseline_floor(baseline: Sequence[ScoredOutput]) -> float:
    """Return a margin that is safely above those of the engine's outputs without speculation."""
    if not baseline:
        return 0
    margins = np.concatenate([scored.margin for scored in baseline])
    positive = margins[margins > 0]
    return max(1.5 * positive.max(), 12 * positive.mean()) if positive.size else 0


def _baseline_drift(baseline: Sequence[ScoredOutput]) -> Float[np.ndarray, " tilts"]:
    """Return the log of an upper confidence bound on the baseline's mean likelihood ratios."""
    log_ratios = [scored.evidence.log_ratios for scored in baseline if not scored.output.greedy]
    if not log_ratios:
        return np.zeros(len(TILTS))
    ratios = np.exp(np.concatenate(log_ratios).astype(float))
    bound = ratios.mean(0) + 4 * ratios.std(0) / np.sqrt(len(ratios))
    return np.log(np.maximum(bound, 1))
