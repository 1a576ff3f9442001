"""Tests whether a file's margins are, all together, larger than the simulated rounding predicts.

It finds a fault that is everywhere and slight, such as a misread config. Each stretch of an output
is one observation: the share of its tokens whose margins exceed a multiple of their noise. Betting
against the most that a correct engine shows on average gives a product whose mean is at most 1.
"""

import math
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np
from jaxtyping import Float

from mtp_jax.oracle.findings import FALSE_ALARM_RATE, Finding
from mtp_jax.oracle.scored_output import ScoredOutput

_STRETCH = 64  # Errors within so many tokens may have one cause, such as a change of expert.
_STAKES = np.array([0.2, 0.5, 0.9])  # The parts of the product that are bet on each stretch.
_MIN_TOKENS = 8


class Level(NamedTuple):
    of_logprobs: bool  # Otherwise it is of the tokens themselves.
    multiple: float  # Of a token's noise.
    allowed: float  # The most that a correct engine exceeds it, as a share of its tokens.


# docs/detection.md gives the shares that correct engines show, which are far below these.
LEVELS = Level(True, 1, 0.10), Level(True, 2, 0.04), Level(True, 4, 0.02), Level(False, 1, 0.002)
_PROOF = math.log(len(LEVELS) * len(_STAKES) / FALSE_ALARM_RATE)


class Excess(NamedTuple):
    """The strongest evidence at any level."""

    log_ratio: float
    level: Level
    share: float

    @property
    def finding(self) -> Finding | None:
        if self.log_ratio <= _PROOF:
            return None
        subject = "log-probabilities" if self.level.of_logprobs else "tokens"
        reason = (
            f"Taken together, the {subject} are further off than rounding explains: "
            f"{self.share:.1%} of them exceed {self.level.multiple:g} times their noise, and a "
            f"correct engine stays under {self.level.allowed:.1%}."
        )
        return Finding("margins", None, reason)


def excess_of(outputs: Sequence[ScoredOutput], baseline: Sequence[ScoredOutput]) -> Excess:
    found = [Excess(0, LEVELS[0], 0)]
    for level in LEVELS:
        usual = _shares(baseline, level)
        allowed = level.allowed
        if usual.size:
            allowed += 1.5 * usual.mean() + 4 * usual.std() / math.sqrt(usual.size)
        shares = _shares(outputs, level)
        if shares.size and allowed < 1:
            log_ratios = np.log1p(np.outer(shares / allowed - 1, _STAKES)).sum(0)
            found.append(Excess(log_ratios.max(), level._replace(allowed=allowed), shares.mean()))
    return max(found, key=lambda excess: excess.log_ratio)


def starts_wrong(outputs: Sequence[ScoredOutput]) -> bool:
    """Whether the outputs' first tokens are off about as often as their later ones, or more."""
    is_off = [scored.margin > scored.noise for scored in outputs]
    early = np.concatenate([flags[:_MIN_TOKENS] for flags in is_off])
    return bool(early.any() and early.mean() >= np.concatenate(is_off).mean() / 4)


def _shares(outputs: Sequence[ScoredOutput], level: Level) -> Float[np.ndarray, " stretches"]:
    """Outputs that repeat one another repeat their errors too, so each stretch counts once."""
    return np.array(list(dict(_stretches(outputs, level)).values()))


def _stretches(outputs: Sequence[ScoredOutput], level: Level) -> Iterator[tuple[int, float]]:
    for scored in outputs:
        output = scored.output
        if output.retokenised or (level.of_logprobs and not scored.has_logprobs):
            continue
        margin = scored.logprob_fit.margin if level.of_logprobs else scored.evidence.token_margin
        exceeds = np.asarray(margin) > level.multiple * scored.noise
        counts = scored.ends_new_ngram
        if level.of_logprobs:
            counts = counts & ~np.isnan(np.array(output.logprobs, float))
        text = hash(tuple(output.prompt))
        for start in range(0, len(exceeds), _STRETCH):
            own = slice(start, start + _STRETCH)
            text = hash((text, *output.tokens[own]))
            # A stretch with few tokens that count says little, so it is made up with correct ones.
            if counts[own].any():
                yield text, exceeds[own][counts[own]].sum() / max(counts[own].sum(), _MIN_TOKENS)
