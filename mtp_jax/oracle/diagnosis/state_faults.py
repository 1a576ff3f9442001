"""Hypotheses that something happens to a request's state, at the token where it goes wrong."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import replace
from functools import partial
from itertools import accumulate

from mtp_jax.limits import BLOCK
from mtp_jax.oracle.diagnosis.deviation import StateFault
from mtp_jax.oracle.diagnosis.sample import MAX_TOKENS, Run, Sample, Suspect
from mtp_jax.oracle.verdict.cause import Cause

_DELAYS = 0, 2  # By how many tokens a fault may precede its first sign.
_SNAPSHOT_LAGS = 2, 8, 32  # By how many tokens a prefix cache's snapshot may be too early.
_PARTNERS = 3
_EARLY = 8
_FIRST_TOKENS = 12  # Of so many outputs.

Trial = Sequence[Run]
"""Its last run is the suspect's. One before that saves a state for it."""


def state_faults(sample: Sample, suspects: Sequence[Suspect]) -> list[Cause]:
    stale = sample.cause(
        "stale_state",
        _explained(sample, _stale),
        "with the state put back to an earlier one, or to zero,",
        "Try the engine with its prefix cache off, and then with speculation off.",
    )
    swapped = sample.cause(
        "swapped_requests",
        _explained(sample, partial(_swapped, suspects=suspects)),
        "with the state of another output that goes wrong",
        "Try one request at a time, and check how slots are indexed when the batch changes.",
    )
    # After its first token, a shift depends on where the engine's steps end, which is not known.
    first_tokens = [replace(one, width=1) for one in suspects if one.scored.has_logprobs]
    narrow = Sample(sample.scorer, sample.precision, first_tokens, _FIRST_TOKENS)
    shifted = [
        one.cause(
            "shifted_convolution",
            _explained(one, _shifted),
            "with the convolution's history shifted by a token",
            "Check how the convolution's state is rolled back after drafts are verified.",
        )
        for one in (sample, narrow)
        if one is sample or len(one.suspects) >= _FIRST_TOKENS // 2
    ]
    return [*stale, *swapped, *max(shifted, key=lambda found: [x.explained for x in found])]


def _explained(sample: Sample, trials_of: Callable[[Suspect], Iterable[Trial]]) -> float:
    """Each suspect is given whichever of its own trials fits it best."""
    best = []
    for suspect in sample.suspects:
        trials = list(trials_of(suspect))
        rescored = sample.rescored([run for trial in trials for run in trial])
        own = [rescored[end - 1] for end in accumulate(map(len, trials))]
        best.append(min(own, key=suspect.misfit, default=suspect.scored))
    return sample.explained(best)


def _stale(suspect: Suspect) -> Iterator[Trial]:
    """The state before position 0 is zero, so saving that one stands for a reset."""
    output = suspect.output
    prompt = len(output.prompt)
    for delay in _DELAYS:
        at = suspect.position - delay
        yield from ([Run(output, StateFault(save, at))] for save in (0, prompt) if save < at)
    boundary = (prompt - 1) // BLOCK * BLOCK
    if suspect.onset < _EARLY and boundary:
        for lag in (*_SNAPSHOT_LAGS, boundary):
            yield [Run(output, StateFault(boundary - lag, boundary))]


def _swapped(suspect: Suspect, suspects: Sequence[Suspect]) -> Iterator[Trial]:
    """A swap damages both requests. The likeliest partners go wrong after about as many tokens."""
    others = [one for one in suspects if one is not suspect and one.output.length <= MAX_TOKENS]
    for other in sorted(others, key=lambda one: abs(one.onset - suspect.onset))[:_PARTNERS]:
        saving = Run(other.output, StateFault(save=other.position))
        at = suspect.position
        yield [saving, Run(suspect.output, StateFault(restore=at, restore_history=at))]


def _shifted(suspect: Suspect) -> Iterator[Trial]:
    yield [Run(suspect.output, StateFault(shift=suspect.position))]
