"""What a request returns, under vLLM's names."""

from collections.abc import Iterable
from dataclasses import dataclass, field

import numpy as np
from jaxtyping import UInt

from mtp_jax.limits import MAX_BLOCK_DRAFTS
from mtp_jax.text.reply import Reply


@dataclass(frozen=True)
class Logprob:
    logprob: float
    rank: int  # 1 for the most likely token.
    decoded_token: str | None


@dataclass(frozen=True)
class Step:
    """One decode step. `token_ids[position : position + accepted]` were drafted in it."""

    position: int  # Output tokens before the step.
    drafts: list[int]
    accepted: int


@dataclass(frozen=True)
class CompletionOutput:
    """One of a request's `n` samples, with its output so far."""

    index: int
    text: str
    token_ids: list[int]
    seed: int  # With n=1, this seed reproduces the sample.
    finish_reason: str | None  # "stop", "length", "abort" or "error"; None while it runs.
    stop_reason: int | str | None  # The stop string or stop token; None for an end token.
    error: str | None
    logprobs: list[dict[int, Logprob]] | None
    cumulative_logprob: float | None
    steps: list[Step] | None
    reply: Reply | None = field(default=None, compare=False)  # From `chat`: the text, parsed.
    # With `enable_return_routed_experts`, once it has ended: for each token but the last.
    routed_experts: UInt[np.ndarray, "tokens layers R"] | None = field(default=None, compare=False)


@dataclass(frozen=True)
class RequestOutput:
    request_id: str
    prompt: str | None
    prompt_token_ids: list[int]
    prompt_logprobs: list[dict[int, Logprob] | None] | None  # The first token has none.
    outputs: list[CompletionOutput]
    finished: bool
    num_cached_tokens: int = 0
    queued_seconds: float | None = field(default=None, compare=False)  # The wait for a slot.


@dataclass
class Stats:
    """The engine's current load, in sequences and pages, and its totals since it was made."""

    running: int = 0
    waiting: int = 0
    free_slots: int = 0
    pages: int = 0
    free_pages: int = 0  # Includes pages that only the prefix cache holds.
    snapshots: int = 0  # How many the prefix cache can hold; 0 if it is off.
    preemptions: int = 0
    prompt_tokens: int = 0  # Counted for each sequence when its first prefill ends.
    cached_tokens: int = 0  # Prompt tokens that came from the prefix cache.
    generated_tokens: int = 0
    drafts: int = 0  # One for each sequence in each step that drafted.
    draft_tokens: int = 0
    accepted_by_position: list[int] = field(default_factory=list)


def acceptance_by_position(outputs: Iterable[CompletionOutput]) -> list[float]:
    """For each draft position, the fraction of traced steps that accepted the drafts up to it.

    A step does not count at a position past the end of an output that ended on an accepted draft.
    """
    verdicts: list[list[bool]] = [[] for _ in range(MAX_BLOCK_DRAFTS)]
    for out in outputs:
        for step in out.steps or ():
            cut_short = step.position + step.accepted == len(out.token_ids)
            for position in range(step.accepted if cut_short else len(step.drafts)):
                verdicts[position].append(position < step.accepted)
    return [sum(accepted) / len(accepted) for accepted in verdicts if accepted]
