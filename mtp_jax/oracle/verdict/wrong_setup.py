"""The signs that outputs fail because the oracle was given the wrong model, prompt or settings.

Each check returns its explanation, or None. docs/detection.md lists them with their thresholds.
"""

from collections.abc import Sequence

import numpy as np

from mtp_jax.oracle.inputs.outputs import final_loop
from mtp_jax.oracle.inputs.request import Source
from mtp_jax.oracle.scoring.rescore import ScoredOutput
from mtp_jax.oracle.verdict.cause import Cause
from mtp_jax.oracle.verdict.findings import FIRST_TOKENS, Fits, Kind, starts_wrong

# Shares of a file's outputs.
_NEARLY_ALL = 0.9
_WIDESPREAD = 0.5
_MAX_STUCK = 0.5  # Another model would still write text, but a broken engine may repeat one token.
# Shares of an output's tokens.
_MIN_EARLY_TO_OVERALL = 0.5  # Tokens must be wrong at the start this often, relative to all.
_MIN_WRONG_LATE = 0.05  # In the second half.
_MAX_WRONG_LOGPROBS = 0.02
# Other parameters must show in so many of the outputs' opening tokens.
_OPENING_TOKENS = 16
_MIN_REJECTED = 4
# A token that was sampled at a temperature of about 1 or less is on average no more surprising
# than this multiple of the entropy, plus the slack. All but the multiple are in nats.
_MAX_ENTROPY_RATIO = 1.25
_SLACK = 0.5
_MAX_EXCESS_SURPRISAL = 20  # In any stretch.
_LOOP_SLACK = 1  # For each token of a loop, over the entropy itself.

_ANOTHER_MODEL = (
    "which suggests another model, chat template or quantisation. Check those, and pass --baseline "
    "for a quantised engine."
)


def sign_of_wrong_setup(fits: Fits, diagnosis: Sequence[Cause]) -> str | None:
    return (
        _wrong_parameters(fits)
        or _wrong_prompt(fits)
        or _wrong_precision(diagnosis)
        or _wrong_model(fits)
    )


def _wrong_parameters(fits: Fits) -> str | None:
    """No row states its parameters, and the outputs look sampled under others than we assumed."""
    misfits = fits.misfits
    suspects = [one for one in fits.suspects if misfits or not one.output.greedy]
    sources = {one.output.parameters_source for one in suspects}
    kinds = {finding.kind for finding in (*misfits.values(), fits.pooled) if finding}
    if Source.ROW in sources or not suspects or not kinds:
        return None
    complaint = f"The sampling parameters from the {' and '.join(sorted(sources))} look wrong"
    if kinds == {Kind.SHARP}:
        return (
            f"{complaint}: the outputs seem to be greedy or sampled at a lower temperature. "
            "Pass the engine's --temperature."
        )
    is_widespread = fits.pooled or len(misfits) >= _WIDESPREAD * len(fits.each)
    if (
        is_widespread
        and all(map(_could_be_sampled, suspects))
        and _parameters_could_explain_the_logprobs(fits, suspects)
        and (Source.FLAGS not in sources or _overrule_the_flags(suspects))
    ):
        return (
            f"{complaint}: the outputs resemble what the model writes under other parameters. "
            "Pass those that the engine used."
        )
    return None


def _wrong_prompt(fits: Fits) -> str | None:
    """Every misfit rests on a prompt that we made, and another prompt would explain it."""
    suspects = fits.suspects if fits.misfits or fits.pooled else []
    if any(one.output.prompt_confirmed for one in suspects):
        return None
    # Log-probabilities that are right at the start show that the prompt is right. Tokens cannot.
    could_be = (
        starts_wrong([one]) or (not one.has_logprobs and _could_be_sampled(one)) for one in suspects
    )
    if fits.doubts_prompts or all(could_be):
        return (
            "The engine did not give its prompt's ids, and the outputs do not fit the prompt that "
            "we made. It may have used another chat template, or added a system prompt. Ask it for "
            "return_token_ids."
        )
    return None


def _wrong_precision(diagnosis: Sequence[Cause]) -> str | None:
    for cause in diagnosis:
        if cause.cause == "precision":
            return f"The engine seems to round more coarsely than was stated. {cause.next_step}"
    return None


def _wrong_model(fits: Fits) -> str | None:
    """The first token comes from prefill, so a fault in speculation would leave it correct."""
    if _has_only_pooled_margins(fits) and starts_wrong(fits.scored):
        return f"The outputs are slightly off from their first tokens on, {_ANOTHER_MODEL}"
    vouched = all(fit.scored.has_logprobs for fit in fits.misfits) and _no_logprob_is_off(fits)
    if not vouched and _are_nearly_all_wrong_throughout(fits):
        return f"Nearly every output is wrong from its first token on, {_ANOTHER_MODEL}"
    return None


def _are_nearly_all_wrong_throughout(fits: Fits) -> bool:
    misfits = fits.misfits
    wrong = [fit.scored.margin > fit.tolerance.soft for fit in misfits]
    wrong_tokens = [fit.scored.token_margin > fit.tolerance.soft for fit in misfits]
    first_rate = np.mean([flags[0] for flags in wrong])
    late_rate = np.median([flags[len(flags) // 2 :].mean() for flags in wrong_tokens])
    is_stuck = [len(set(fit.scored.output.tokens[:FIRST_TOKENS])) == 1 for fit in misfits]
    return bool(
        len(misfits) >= _NEARLY_ALL * len(fits.each)
        and first_rate > 0
        and first_rate >= _MIN_EARLY_TO_OVERALL * np.concatenate(wrong).mean()
        and late_rate >= _MIN_WRONG_LATE
        and np.mean(is_stuck) <= _MAX_STUCK
    )


def _has_only_pooled_margins(fits: Fits) -> bool:
    return not fits.misfits and fits.pooled is not None and fits.pooled.kind == Kind.MARGINS


def _no_logprob_is_off(fits: Fits) -> bool:
    shares = ((fit.scored.logprob_fit.margin > fit.tolerance.soft).mean() for fit in fits.misfits)
    return bool(max(shares, default=0) <= _MAX_WRONG_LOGPROBS)


def _parameters_could_explain_the_logprobs(fits: Fits, suspects: Sequence[ScoredOutput]) -> bool:
    """Only the temperature can change log-probabilities, which are then wrong from the start."""
    if _no_logprob_is_off(fits) and not _has_only_pooled_margins(fits):
        return True
    num_early = sum((finding.position or 0) < FIRST_TOKENS for finding in fits.misfits.values())
    is_stated = any(one.output.temperature_source in (Source.ROW, Source.FLAGS) for one in suspects)
    return not is_stated and num_early >= _NEARLY_ALL * len(fits.each)


def _overrule_the_flags(suspects: Sequence[ScoredOutput]) -> bool:
    """The sampler must reject several early tokens, and about as often as later ones.

    A damaged state makes greedy tokens look sampled, so those also need log-probabilities.
    """
    rejected = [one.evidence.token_margin > 0 for one in suspects]
    early = np.concatenate([flags[:_OPENING_TOKENS] for flags in rejected])
    return bool(
        all(one.has_logprobs for one in suspects if one.output.greedy)
        and early.sum() >= _MIN_REJECTED
        and early.mean() >= _MIN_EARLY_TO_OVERALL * np.concatenate(rejected).mean()
    )


def _could_be_sampled(scored: ScoredOutput) -> bool:
    """Whether the model could have written the output at a temperature of about 1 or less."""
    surprisal = -scored.evidence.raw_logprob
    entropy = scored.evidence.entropy
    loop = final_loop(scored.output.tokens)
    if loop and surprisal[loop.start :].mean() > entropy[loop.start :].mean() + _LOOP_SLACK:
        return False
    excess = np.cumsum(np.concatenate([[0.0], surprisal - _MAX_ENTROPY_RATIO * entropy - _SLACK]))
    return bool((excess - np.minimum.accumulate(excess)).max() < _MAX_EXCESS_SURPRISAL)
