"""Recognises outputs that fail because the oracle was given the wrong model or parameters.

Such failures are not the engine's fault, so the verdict on them is "inconclusive". Each check
returns its explanation, or None.
"""

from collections.abc import Mapping, Sequence

import numpy as np

from mtp_jax.oracle.endings import final_loop
from mtp_jax.oracle.findings import Finding
from mtp_jax.oracle.scored_output import ScoredOutput
from mtp_jax.oracle.tolerance import Tolerance

_NEARLY_ALL = 0.9
_FIRST_TOKENS = 8


def wrong_model(failed: Mapping[ScoredOutput, Tolerance], num_outputs: int) -> str | None:
    """Check whether nearly every output is wrong throughout, even at its first token.

    The first token comes from prefill, so a fault in speculative decoding would leave it correct.
    """
    if not failed or len(failed) < _NEARLY_ALL * num_outputs:
        return None
    wrong = []
    late_wrong_tokens = []
    for scored, tolerance in failed.items():
        wrong.append(scored.margin > tolerance.soft)
        wrong_tokens = scored.evidence.token_margin > tolerance.soft
        late_wrong_tokens.append(wrong_tokens[len(wrong_tokens) // 2 :])
    first_rate = np.mean([flags[0] for flags in wrong])
    overall_rate = np.concatenate(wrong).mean()
    late_rate = np.concatenate(late_wrong_tokens).mean()
    if not first_rate or first_rate < overall_rate / 2 or late_rate < 0.05:
        return None
    # Another model would still write text, whereas a broken engine often repeats one token.
    is_stuck = [len(set(scored.output.tokens[:_FIRST_TOKENS])) == 1 for scored in failed]
    if np.mean(is_stuck) > 0.5:
        return None
    return (
        "Nearly every output is wrong from its first token on, which suggests another model, chat "
        "template or quantisation. Check those, and pass --baseline for a quantised engine."
    )


def wrong_parameters(
    failed: Mapping[ScoredOutput, Finding],
    outputs: Sequence[ScoredOutput],
    pooled: Finding | None,
) -> str | None:
    """Check whether the parameters were assumed, and the outputs look sampled under other ones."""
    suspects = list(failed) or [scored for scored in outputs if not scored.output.greedy]
    sources = {scored.output.temperature_source for scored in suspects}
    kinds = {finding.kind for finding in (*failed.values(), pooled) if finding}
    if "row" in sources or not kinds:
        return None
    complaint = f"The sampling parameters from the {' and '.join(sorted(sources))} look wrong"
    if kinds == {"sharp"}:
        return (
            f"{complaint}: the outputs seem to be greedy or sampled at a lower temperature. "
            "Pass the engine's --temperature."
        )

    if "logprob" in kinds:
        # Log-probabilities that were scaled by another temperature are wrong from the start.
        num_early = sum((finding.position or 0) < _FIRST_TOKENS for finding in failed.values())
        if "flags" in sources or num_early < _NEARLY_ALL * len(outputs):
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


def _could_be_sampled(scored: ScoredOutput) -> bool:
    """Whether the model could have written the output at a temperature of about 1 or less."""
    surprisal = -scored.evidence.raw_logprob
    entropy = scored.evidence.entropy
    loop = final_loop(scored.output.tokens)
    if loop and surprisal[loop.start :].mean() > entropy[loop.start :].mean() + 1:
        return False
    excess = np.cumsum(np.append(0, surprisal - 1.25 * entropy - 0.5))
    worst_window = (excess - np.minimum.accumulate(excess)).max()
    return bool(worst_window < 20)


def _wrong_from_the_start(outputs: Sequence[ScoredOutput]) -> bool:
    """Whether the sampler would reject several early tokens, and about as often as later ones."""
    rejected = [scored.evidence.token_margin > 0 for scored in outputs]
    early = np.concatenate([flags[:16] for flags in rejected])
    return bool(early.sum() >= 4 and early.mean() >= np.concatenate(rejected).mean() / 2)
