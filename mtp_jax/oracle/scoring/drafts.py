"""What our drafter would have drafted at each token of another engine's output."""

from collections.abc import Iterator, Sequence

import numpy as np
from jaxtyping import Int

from mtp_jax.engine.scoring import Scorer
from mtp_jax.oracle.inputs.outputs import Output
from mtp_jax.oracle.scoring.rescore import Group, groups, hidden_states


def matching_drafts(
    scorer: Scorer, outputs: Sequence[Output], k: int
) -> Iterator[Int[np.ndarray, " _"]]:
    """For each output, yield how many of k drafts match after each token but the last."""
    for group in groups(scorer, outputs):
        yield from _group_matches(scorer, group, k)


def _group_matches(scorer: Scorer, group: Group, k: int) -> list[Int[np.ndarray, " _"]]:
    """Draft from every position, starting at the end of each output and moving back.

    In that order, a chain of drafts overwrites only entries of the drafter's KV cache that no later
    chain reads.
    """
    hidden = hidden_states(scorer, group)
    token_lists = [output.tokens for output in group.values()]
    matches = [np.zeros(len(tokens), int) for tokens in token_lists]
    batch_size = scorer.capacity.slots
    for distance in range(1, max(map(len, token_lists))):
        # A short output waits at its first token until the others are done.
        positions = [max(len(tokens) - 1 - distance, 0) for tokens in token_lists]
        offsets = np.zeros(batch_size, np.int32)
        last_tokens = np.zeros(batch_size, np.int32)
        previous = np.zeros((batch_size, hidden[0].shape[1]), np.float32)
        for row, position in enumerate(positions):
            offsets[row] = position + 1 - len(token_lists[row])
            last_tokens[row] = token_lists[row][position]
            previous[row] = hidden[row][position]
        chain = scorer.draft_chains(list(group), offsets, last_tokens, previous, k)
        drafts = np.transpose([np.asarray(logits.argmax(1)) for logits in chain])
        for row, position in enumerate(positions):
            following = token_lists[row][position + 1 : position + 1 + k]
            matches[row][position] = _common_prefix_length(drafts[row].tolist(), following)
    return [counts[:-1] for counts in matches]


def _common_prefix_length(drafts: list[int], tokens: list[int]) -> int:
    length = 0
    while length < len(tokens) and drafts[length] == tokens[length]:
        length += 1
    return length
