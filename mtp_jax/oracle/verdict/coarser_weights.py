"""Weighs a misfit against the chance that the engine ran a quantised copy of the weights.

Quantised weights move every token's logits, from the first token on. So the tokens that fit best
set a limit on how coarse the weights can be, and only what exceeds the noise of such weights is the
engine's fault. That noise is simulated once, for about 4 bits, and then scaled.
"""

import math
from collections.abc import Sequence
from dataclasses import replace

import numpy as np
from jaxtyping import Bool, Float

from mtp_jax.oracle.scoring.rescore import ScoredOutput, log_odds
from mtp_jax.oracle.verdict.findings import FALSE_ALARM_RATE, FIRST_TOKENS

SCALES = 2.0 ** np.arange(3, -16, -0.25)
"""Multiples of the simulated noise, from more than 2 bits have down to next to none."""
USUAL_LIMIT = 2
"""That of about 3 bits. Only log-probabilities that are further off suggest a larger scale."""
CACHE_LIMIT = 1.25
"""The largest scale if the simulated noise is that of llama.cpp's coarsest KV cache."""

_MEDIAN_ERROR = 0.08  # Of a quantised engine's log-odds, as a share of the noise, at the least.
_QUIET_LEVELS = 1, 1 / 4, 1 / 16, 1 / 64  # Errors are below x times their median x / 2 of the time.
_NEAR_TIE = 0.5  # In median errors.
_UPSET_SHARE = 0.25  # The least share of near ties in which such errors choose the runner-up.
_CERTAIN = -0.01  # The log-probability of a token that is too likely to show an error.


def coarsest_scale(simulated: Sequence[ScoredOutput]) -> float:
    """The largest of `SCALES` for which the outputs do not fit too well, or else 0."""
    errors, is_early = _logprob_errors(simulated)
    gaps, is_top = _greedy_choices(simulated)
    limit = max(USUAL_LIMIT, 2 * np.median(errors) / _MEDIAN_ERROR if errors.size else 0)
    for scale in SCALES[limit >= SCALES]:
        median = _MEDIAN_ERROR * scale
        tests = [(is_top[gaps < _NEAR_TIE * median], 1 - _UPSET_SHARE)]
        for group in (errors, errors[is_early]):
            tests += [(group < level * median, level / 2) for level in _QUIET_LEVELS]
        if max(_surprise(*test) for test in tests) < math.log(len(tests) / FALSE_ALARM_RATE):
            return float(scale)
    return 0


def with_noise_of(stated: ScoredOutput, simulated: ScoredOutput, scale: float) -> ScoredOutput:
    """The output with the noise of weights that are `scale` times as coarse as the simulated."""
    fine, coarse = stated.evidence, simulated.evidence
    allowance = np.maximum(fine.log_ratios - coarse.log_ratios, 0)
    evidence = fine.replace(
        noise=np.maximum(fine.noise, scale * coarse.noise),
        log_ratios=fine.log_ratios - scale * allowance,
    )
    misrouting = stated.misrouting
    if misrouting is not None and simulated.misrouting is not None and scale:
        misrouting = np.minimum(misrouting, simulated.misrouting / scale)
    return replace(stated, evidence=evidence, misrouting=misrouting, stated_noise=stated.noise)


def _surprise(happened: Bool[np.ndarray, " N"], chance: float) -> float:
    """Chernoff's bound on the improbability of so many events, each of at most this chance."""
    share = happened.mean() if happened.size else 0
    if share <= chance:
        return 0
    pairs = (share, chance), (1 - share, 1 - chance)
    return happened.size * sum(seen * math.log(seen / usual) for seen, usual in pairs if seen)


def _logprob_errors(
    simulated: Sequence[ScoredOutput],
) -> tuple[Float[np.ndarray, " N"], Bool[np.ndarray, " N"]]:
    """Each error in log-odds as a share of its noise, and whether its token is among the first."""
    rows = [np.empty((0, 3))]
    for scored in simulated:
        fit = scored.logprob_fit
        if scored.has_logprobs and not fit.is_a_range:
            reported = np.array(scored.output.logprobs, float)
            error = np.abs(log_odds(reported) - log_odds(fit.expected)) / scored.noise
            if fit.convention == "temperature-scaled" and not scored.output.greedy:
                error *= scored.output.params.temperature
            columns = fit.expected, error, np.arange(len(error)) < FIRST_TOKENS
            counts = scored.ends_new_ngram & ~np.isnan(reported) & (fit.expected < _CERTAIN)
            rows.append(np.column_stack(columns)[counts])
    return _without_repeats(rows)


def _greedy_choices(
    simulated: Sequence[ScoredOutput],
) -> tuple[Float[np.ndarray, " N"], Bool[np.ndarray, " N"]]:
    """The lead of each top token as a share of its noise, and whether the engine chose it."""
    rows = [np.empty((0, 3))]
    for scored in simulated:
        evidence = scored.evidence
        if scored.output.greedy and not scored.output.retokenised:
            lead = np.asarray(evidence.lead)
            columns = lead, lead / scored.noise, evidence.token_margin == 0
            rows.append(np.column_stack(columns)[scored.ends_new_ngram & evidence.is_judged])
    return _without_repeats(rows)


def _without_repeats(
    rows: list[Float[np.ndarray, "_ 3"]],
) -> tuple[Float[np.ndarray, " N"], Bool[np.ndarray, " N"]]:
    """Outputs that share a start repeat its errors. The first column tells the positions apart."""
    table = np.concatenate(rows)
    _, first = np.unique(table[:, 0], return_index=True)
    return table[first, 1], table[first, 2].astype(bool)
