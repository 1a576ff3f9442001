"""Recognises outputs that fail because the oracle was given the wrong model or parameters.

Such failures are not the engine's fault, so the verdict on them is "inconclusive". Each check
returns its explanation, or None.
"""

from collections.abc import Sequence

import numpy as np

from mtp_jax.oracle.endings import final_loop
from mtp_jax.oracle.judge import Failure, Judgement
from mtp_jax.oracle.pooled_margins import starts_wrong
from mtp_jax.oracle.scored_output import ScoredOutput

_NEARLY_ALL = 0.9
_FIRST_TOKENS = 8
_ANOTHER_MODEL = (
    "which suggests another model, chat template or quantisation. Check those, and pass --baseline "
    "for a quantised engine."
)


def misconfiguration_of(judgement: Judgement) -> str | None:
    is_explained = any(cause.is_engines_fault for cause in judgement.diagnosis)
    if not judgement.has_misfit or (is_explained and judgement.verdict == "corrupted"):
        return None
    checks = _wrong_parameters, _wrong_prompt, _wrong_precision, _wrong_model
    return next(filter(None, (check(judgement) for check in checks)), None)


def _wrong_prompt(judgement: Judgement) -> str | None:
    """Check whether every failure rests on a prompt that we made, and another would explain it."""
    suspects = [failure.scored for failure in judgement.failed]
    if judgement.pooled and not suspects:
        suspects = judgement.scored
    if any(scored.output.prompt_confirmed for scored in suspects):
        return None
    # Log-probabilities that are right at the start show that the prompt is right. Tokens cannot.
    could_be = [
        starts_wrong([one]) or (not one.has_logprobs and _could_be_sampled(one)) for one in suspects
    ]
    if not (judgement.doubts_prompts or all(could_be)):
        return None
    return (
        "The engine did not give its prompt's ids, and the outputs do not fit the prompt that we "
        "made. It may have used another chat template, or added a system prompt. Ask it for "
        "return_token_ids."
    )


def _wrong_precision(judgement: Judgement) -> str | None:
    for cause in judgement.diagnosis:
        if cause.cause == "precision":
            return f"The engine seems to round more coarsely than was stated. {cause.next_step}"
    return None


def _wrong_model(judgement: Judgement) -> str | None:
    """Check whether nearly every output is wrong throughout, even at its first token.

    The first token comes from prefill, so a fault in speculative decoding would leave it correct.
    """
    failed = judgement.failed
    is_slight = not failed and judgement.pooled and judgement.pooled.kind == "margins"
    if is_slight and starts_wrong(judgement.scored):
        return f"The outputs are slightly off from their first tokens on, {_ANOTHER_MODEL}"
    if not failed or len(failed) < _NEARLY_ALL * len(judgement.scored):
        return None
    wrong = []
    late_wrong_tokens = []
    for scored, tolerance, _ in failed:
        wrong.append(scored.margin > tolerance.soft)
        wrong_tokens = scored.evidence.token_margin > tolerance.soft
        late_wrong_tokens.append(wrong_tokens[len(wrong_tokens) // 2 :])
    first_rate = np.mean([flags[0] for flags in wrong])
    overall_rate = np.concatenate(wrong).mean()
    late_rate = np.median([flags.mean() for flags in late_wrong_tokens])
    if not first_rate or first_rate < overall_rate / 2 or late_rate < 0.05:
        return None
    # Another model would still write text, whereas a broken engine often repeats one token.
    is_stuck = [len(set(one.scored.output.tokens[:_FIRST_TOKENS])) == 1 for one in failed]
    if np.mean(is_stuck) > 0.5:
        return None
    return f"Nearly every output is wrong from its first token on, {_ANOTHER_MODEL}"


def _wrong_parameters(judgement: Judgement) -> str | None:
    """Check whether the parameters were assumed, and the outputs look sampled under other ones."""
    failed = judgement.failed
    outputs = judgement.scored
    pooled = judgement.pooled
    suspects = [one.scored for one in failed] or [one for one in outputs if not one.output.greedy]
    sources = {_source_of_parameters(scored) for scored in suspects}
    kinds = {finding.kind for finding in (*(one.finding for one in failed), pooled) if finding}
    if "row" in sources or not suspects or not kinds:
        return None
    complaint = f"The sampling parameters from the {' and '.join(sorted(sources))} look wrong"
    if kinds == {"sharp"}:
        return (
            f"{complaint}: the outputs seem to be greedy or sampled at a lower temperature. "
            "Pass the engine's --temperature."
        )

    # Only the temperature can change log-probabilities, which are then wrong from the start.
    if any(map(_has_wrong_logprobs, failed)) or (
        pooled and pooled.kind == "margins" and not failed
    ):
        num_early = sum((one.finding.position or 0) < _FIRST_TOKENS for one in failed)
        is_stated = any(one.output.temperature_source in ("row", "flags") for one in suspects)
        if is_stated or num_early < _NEARLY_ALL * len(outputs):
            return None
    # A damaged state makes greedy tokens look sampled, so only log-probabilities can overrule this.
    if "flags" in sources and any(one.output.greedy and not one.has_logprobs for one in suspects):
        return None
    if not pooled and len(failed) < len(outputs) / 2:
        return None
    if not all(map(_could_be_sampled, suspects)):
        return None
    if "flags" in sources and not _wrong_from_the_start(suspects):
        return None
    return (
        f"{complaint}: the outputs resemble what the model writes under other parameters. "
        "Pass those that the engine used."
    )


def _source_of_parameters(scored: ScoredOutput) -> str:
    """A request's temperature does not settle its filters, which a server's flags may have set."""
    output = scored.output
    if output.temperature_source != "row" or output.greedy or output.filters_stated:
        return output.temperature_source
    return "engine's defaults"


def _has_wrong_logprobs(failure: Failure) -> bool:
    return bool((failure.scored.logprob_fit.margin > failure.tolerance.soft).mean() > 0.02)


def _could_be_sampled(scored: ScoredOutput) -> bool:
    """Whether the model could have written the output at a temperature of about 1 or less."""
    surprisal = -scored.evidence.raw_logprob
    entropy = scored.evidence.entropy
    loop = final_loop(scored.output.tokens)
    if loop and surprisal[loop.start :].mean() > entropy[loop.start :].mean() + 1:
        return False
    excess = np.cumsum(np.concatenate([[0.0], surprisal - 1.25 * entropy - 0.5]))
    worst_window = (excess - np.minimum.accumulate(excess)).max()
    return bool(worst_window < 20)


def _wrong_from_the_start(outputs: Sequence[ScoredOutput]) -> bool:
    """Whether the sampler would reject several early tokens, and about as often as later ones."""
    rejected = [scored.evidence.token_margin > 0 for scored in outputs]
    early = np.concatenate([flags[:16] for flags in rejected])
    return bool(early.sum() >= 4 and early.mean() >= np.concatenate(rejected).mean() / 2)
