"""Sequences as a `Policy` takes them: end to end in whole blocks, as in a prefill."""

from collections.abc import Sequence
from typing import Any

import jax.numpy as jnp
import numpy as np
from flax import struct
from jax import Array
from jaxtyping import Bool, Int32

from mtp_jax.limits import BLOCK, pages_for


class Blocks(struct.PyTreeNode):
    """Every block is full. What pads a sequence comes after it, and so cannot affect it."""

    tokens: Int32[Array, "N L"]
    starts: Int32[Array, " N"]  # The position of each block in its sequence.
    is_scored: Bool[Array, "N L"]  # As `Batch.mask`.
    is_live: Bool[Array, "N L"]  # False for padding.

    @property
    def first_blocks(self) -> Int32[Array, " N"]:
        """For each block, the one with which its sequence begins."""
        return jnp.arange(len(self.starts)) - self.starts // BLOCK

    @property
    def positions(self) -> Int32[Array, " T"]:
        return (self.starts[:, None] + jnp.arange(BLOCK)).ravel()


class Batch(struct.PyTreeNode):
    """Pass it to a jitted function as an argument, and do not donate it.

    `tokens` and `mask` have the shape of `Policy.logprobs`. The mask is true for each token that
    has a log-probability, and is not of a prompt. The other fields are private.
    """

    tokens: Int32[Array, "B width"]
    mask: Bool[Array, "B width"]
    places: Int32[Array, "B width"]  # The token that predicts each, or else -1.
    blocks: Blocks
    # The weights that are not trained. A jitted function would otherwise hold them as constants.
    frozen: Any


def padded_size(count: int) -> int:
    """The next of 1, 2, 3, 4, 6, 8, 12, 16 and so on."""
    power = 1 << (count - 1).bit_length()
    return 3 * power // 4 if count <= 3 * power // 4 else power


def packed(sequences: Sequence[list[int]], prompt_lengths: Sequence[int], frozen: Any) -> Batch:
    def by_block(x: np.ndarray) -> Array:
        return jnp.asarray(x.reshape(-1, BLOCK))

    counts = [pages_for(len(tokens)) for tokens in sequences]
    shape = len(sequences), BLOCK << (max(counts) - 1).bit_length()
    tokens, places = np.zeros(shape, np.int32), np.full(shape, -1, np.int32)
    mask = np.zeros(shape, bool)
    starts = np.zeros(padded_size(sum(counts)), np.int32)
    flat = np.zeros(len(starts) * BLOCK, np.int32)
    is_scored, is_live = np.zeros((2, len(flat)), bool)
    block = 0
    for row, (own, prompt, count) in enumerate(zip(sequences, prompt_lengths, counts, strict=True)):
        at = block * BLOCK + np.arange(len(own))
        tokens[row, : len(own)] = flat[at] = own
        places[row, 1 : len(own)] = at[:-1]
        mask[row, max(prompt, 1) : len(own)] = is_scored[at[max(prompt, 1) :]] = True
        is_live[at] = True
        starts[block : block + count] = BLOCK * np.arange(count)
        block += count
    blocks = Blocks(by_block(flat), jnp.asarray(starts), by_block(is_scored), by_block(is_live))
    return Batch(jnp.asarray(tokens), jnp.asarray(mask), jnp.asarray(places), blocks, frozen)
