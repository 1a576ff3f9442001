"""Names the likely causes of a failure.

It scores a few stretches of the failing outputs again, under one hypothesis after another, and sees
which of them removes the misfit. Faults that cannot be replayed are known only by their pattern.

    sample          chooses the stretches, scores them again and measures their misfit
    deviation       is the program that runs the model with a fault
    faults          tries a misread config and a damaged state, and looks for known patterns
    redraw          looks for bad tokens where drafts were rejected
    setup           tries other prompts, sampling settings and precisions
"""

import math
from collections.abc import Callable
from dataclasses import replace
from functools import partial

from mtp_jax.engine.scoring import Scorer
from mtp_jax.oracle.diagnosis import faults, setup
from mtp_jax.oracle.diagnosis.redraw import bad_redraws
from mtp_jax.oracle.diagnosis.sample import MAX_TOKENS, Sample, Suspect, suspects_of
from mtp_jax.oracle.inputs.outputs import Reader
from mtp_jax.oracle.scoring.precision import Precision
from mtp_jax.oracle.verdict.cause import Cause
from mtp_jax.oracle.verdict.findings import Fits, Kind, starts_wrong
from mtp_jax.utils.progress import progress_bar

_MAX_SUSPECTS = 16
_MAX_CAUSES = 3
_RIVAL = 1.5
_MIN_FIRST_TOKENS = 8
_NEXT_STEP = (
    "Collect outputs with log-probabilities, with speculation off and one request at a time, and "
    "see which of them fail. `mtp-jax diff` can find the first layer that differs."
)


def diagnose(scorer: Scorer, reader: Reader, precision: Precision, fits: Fits) -> list[Cause]:
    """Return the likely causes, best first, or else the one cause "unknown"."""
    suspects = suspects_of(fits)[:_MAX_SUSPECTS]
    sample = Sample(scorer, precision, suspects)
    if not sample.suspects:
        evidence = f"No output goes wrong within {MAX_TOKENS} tokens of its prompt's start."
        unknown = Cause("unknown", None, evidence, _NEXT_STEP)
        return faults.nan_logits(suspects) or [unknown]
    causes: list[Cause] = []
    searches = _searches(sample, suspects, reader, fits)
    with progress_bar("Diagnosing", len(searches)) as advance:
        for search in searches:
            causes += search()
            advance(1)
            if any(cause.confidence == "likely" for cause in causes):
                break
    # Among equals, the order is that of the searches.
    causes.sort(key=lambda cause: (cause.confidence != "likely", -cause.explained))
    unknown = Cause("unknown", None, "No hypothesis explains the misfit.", _NEXT_STEP)
    return _with_rivals_weighed(causes)[:_MAX_CAUSES] or [unknown]


def _with_rivals_weighed(causes: list[Cause]) -> list[Cause]:
    """Only the best can be likely, and only if no other leaves nearly as little of the misfit."""
    left = [1 - cause.explained for cause in causes if cause.is_reproduced]
    stands_out = len(left) < 2 or left[1] > _RIVAL * left[0]
    return [
        cause if stands_out and not at else replace(cause, confidence="possible")
        for at, cause in enumerate(causes)
    ]


def _prefill_is_right(suspects: list[Suspect]) -> bool:
    """A fault of speculation can show at the second token, but not at the first."""
    logprobs = [(one, one.scored.output.logprobs) for one in suspects]
    is_off = [one.ratios[0] > 1 for one, given in logprobs if given and not math.isnan(given[0])]
    return len(is_off) >= _MIN_FIRST_TOKENS and 4 * sum(is_off) <= len(is_off)


def _searches(
    sample: Sample, suspects: list[Suspect], reader: Reader, fits: Fits
) -> list[Callable[[], list[Cause]]]:
    """The searches that could apply, in order. The first to find a likely cause is the last."""
    sampling = partial(setup.other_sampling, sample, fits)
    redraws = partial(bad_redraws, sample.scorer, suspects, fits)
    findings = fits.misfits.values() or [fits.pooled]
    if all(one and one.kind in (Kind.FLAT, Kind.SHARP) for one in findings):
        # Every token is allowed, and has the right log-probability.
        return [redraws, sampling]
    if all(one and one.kind == Kind.ROUTING for one in findings):
        return [faults.faulty_router]
    nan = partial(faults.nan_logits, suspects)
    unverified = partial(faults.unverified_drafts, sample, suspects)
    misreported = partial(faults.wrong_logprobs, fits)
    is_recurrent = sample.scorer.setup.config.is_recurrent
    state = [partial(faults.state_faults, sample, suspects)] if is_recurrent else []
    leftover = [partial(faults.leftover_state, suspects, fits)] if is_recurrent else []
    rejected = [partial(faults.rejected_drafts, suspects)] if is_recurrent else []
    if not starts_wrong([suspect.scored for suspect in suspects]):
        return [nan, unverified, misreported, *state, redraws, *rejected]
    return [
        nan,
        unverified,
        misreported,
        partial(faults.config_faults, sample),
        partial(setup.other_prompts, sample, reader),
        *state,
        *leftover,
        redraws,
        *(rejected if _prefill_is_right(suspects) else []),
        sampling,
        partial(setup.coarser_precision, sample, fits),
    ]
