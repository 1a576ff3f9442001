"""What a request returns, under vLLM's names."""

from collections.abc import Iterable
from dataclasses import dataclass

from mtp_jax.engine.limits import MAX_DRAFTS


@dataclass(frozen=True)
class Logprob:
    logprob: float
    rank: int  # 1 for the likeliest token.
    decoded_token: str | None


@dataclass(frozen=True)
class Step:
    """One decode step. `token_ids[position : position + accepted]` were drafted in it."""

    position: int  # Output tokens before the step.
    drafts: list[int]
    accepted: int


@dataclass(frozen=True)
class CompletionOutput:
    """One sample, as far as it has come."""

    index: int
    text: str
    token_ids: list[int]
    seed: int  # Reproduces this sample alone.
    finish_reason: str | None  # "stop", "length", "abort" or "error"; None while it runs.
    stop_reason: int | str | None  # The stop string or stop token; None for an end token.
    error: str | None
    logprobs: list[dict[int, Logprob]] | None
    cumulative_logprob: float | None
    steps: list[Step] | None


@dataclass(frozen=True)
class RequestOutput:
    request_id: str
    prompt: str | None
    prompt_token_ids: list[int]
    prompt_logprobs: list[dict[int, Logprob] | None] | None  # The first token has none.
    outputs: list[CompletionOutput]
    finished: bool
    num_cached_tokens: int = 0


def acceptance_by_position(outputs: Iterable[CompletionOutput]) -> list[float]:
    """For each draft position, the share of traced steps that accepted the drafts up to it.

    A step does not count at a position past the end of an output that ended on an accepted draft.
    """
    verdicts: list[list[bool]] = [[] for _ in range(MAX_DRAFTS)]
    for out in outputs:
        for step in out.steps or ():
            cut_short = step.position + step.accepted == len(out.token_ids)
            for position in range(step.accepted if cut_short else len(step.drafts)):
                verdicts[position].append(position < step.accepted)
    return [sum(accepted) / len(accepted) for accepted in verdicts if accepted]
