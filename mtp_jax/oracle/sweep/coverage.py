"""Says what a sweep did not test, so that a pass is not taken for more than it is."""

from collections.abc import Sequence

from mtp_jax.oracle.sweep.conditions import LONG_OUTPUTS, LONG_PREFILL, PROMPT_LENGTHS
from mtp_jax.oracle.sweep.files import Trial

_NEVER_TESTED = "chat templates", "tools", "grammars", "penalties", "aborted requests"


def untested(trials: Sequence[Trial]) -> list[str]:
    """Only a request that got a usable reply has tested anything."""
    replies = [(trial, row) for trial in trials for row in trial.rows if "error" not in row]
    names = {trial.condition.name for trial, _ in replies}
    is_tested = {
        "greedy decoding": any(row.get("temperature") == 0 for _, row in replies),
        "sampling": any(row.get("temperature") for _, row in replies),
        "log-probabilities": any(row.get("logprobs") for _, row in replies),
        "concurrent requests": any(trial.condition.concurrency > 1 for trial, _ in replies),
        # A server that does not count its cached tokens gets the benefit of the doubt.
        "hits of the prefix cache": any(
            trial.condition.warm and row.get("cached_tokens") != 0 for trial, row in replies
        ),
        "streaming": any(trial.condition.stream for trial, _ in replies),
        **{name: name in names for name in (PROMPT_LENGTHS, LONG_OUTPUTS, LONG_PREFILL)},
    }
    return [*(name for name, tested in is_tested.items() if not tested), *_NEVER_TESTED]


def describe_coverage(trials: Sequence[Trial]) -> str:
    *most, last = untested(trials)
    text = f"The sweep did not test {', '.join(most)} or {last}."
    rates = [trial.acceptance.per_step for trial in trials if trial.acceptance]
    if not rates:
        return f"{text} The server reported no drafts, so it may not have speculated at all."
    if not any(rates):
        return f"{text} The server accepted no draft, so only rejections were tested."
    return text
