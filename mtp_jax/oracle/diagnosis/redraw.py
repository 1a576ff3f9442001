"""The hypothesis that the engine draws a bad token whenever it has rejected a draft.

Our drafter shows where its steps would have ended. A step ends either with a *redraw*, in place of
a rejected draft, or with a plain draw after all its drafts. An output's first token is plain too.
A wrong temperature or a damaged state would spoil both kinds alike.
"""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np
from jaxtyping import Bool, Int

from mtp_jax.engine.scoring import Scorer
from mtp_jax.oracle.diagnosis.sample import MAX_TOKENS, Suspect, binomial_tail
from mtp_jax.oracle.scoring.drafts import matching_drafts
from mtp_jax.oracle.verdict.cause import Cause
from mtp_jax.oracle.verdict.findings import Fits

_MOST_DRAFTS = 4
_TOKENS = 96  # Of each output.
_UNLIKELY = 2  # A log-likelihood ratio that few correctly sampled tokens reach.
_MIN_BAD = 6
_MIN_BAD_SHARE = 0.3
# The chances, if plain draws were as often bad as redraws, of seeing so few bad ones.
_LIKELY, _POSSIBLE = 1e-3, 0.1


def bad_redraws(scorer: Scorer, suspects: Sequence[Suspect], fits: Fits) -> list[Cause]:
    suspects = [one for one in suspects if len(one.scored.output.prompt) <= MAX_TOKENS]
    most = min(scorer.most_drafts, _MOST_DRAFTS)
    if not most or not suspects or any(one.output.greedy for one in suspects):
        return []
    outputs = [one.scored.output for one in suspects]
    starts = [replace(output, tokens=output.tokens[:_TOKENS]) for output in outputs]
    matches = list(matching_drafts(scorer, starts, most))
    is_bad = [one.wrong_tokens | _is_unlikely(one) for one in suspects]
    trials = []
    for drafts in range(1, most + 1):
        parts = (_by_kind(*pair, drafts) for pair in zip(is_bad, matches, strict=True))
        redrawn, plain = map(np.concatenate, zip(*parts, strict=True))
        if redrawn.sum() >= _MIN_BAD and redrawn.mean() >= _MIN_BAD_SHARE:
            chance = binomial_tail(~plain, 1 - redrawn.mean())
            trials.append((chance, redrawn.sum(), len(redrawn), plain.sum(), len(plain)))
    chance, *counts = min(trials, default=[1])
    if chance > _POSSIBLE or not all(one.may_have_right_logits for one in suspects):
        return []
    has_right_logits = all(one.has_right_logits for one in suspects) or any(
        fit.scored.output.greedy and not fit.finding for fit in fits.each
    )
    evidence = (
        "{} of {} tokens that replace a rejected draft are wrong or very unlikely, and so are only "
        "{} of {} that are drawn without one."
    ).format(*counts)
    next_step = "Check the distribution from which a token is drawn after a rejection."
    is_likely = chance < _LIKELY and has_right_logits
    return [Cause("bad_redraw", "likely" if is_likely else "possible", evidence, next_step)]


def _is_unlikely(suspect: Suspect) -> Bool[np.ndarray, " T"]:
    return np.asarray(suspect.scored.evidence.log_ratios)[:, -1] > _UNLIKELY


def _by_kind(
    is_bad: Bool[np.ndarray, " T"], matches: Int[np.ndarray, " _"], drafts: int
) -> tuple[Bool[np.ndarray, " redraws"], Bool[np.ndarray, " plain"]]:
    redraws: list[int] = []
    plain = [0]
    end = 0
    while end + drafts < len(matches):
        accepted = min(matches[end], drafts)
        end += accepted + 1
        (plain if accepted == drafts else redraws).append(end)
    return is_bad[redraws], is_bad[plain]
