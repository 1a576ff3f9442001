"""Turns the sequences of a step into the padded arrays that its program takes."""

from collections.abc import Iterator, Mapping
from collections.abc import Sequence as GenericSequence
from typing import Any

import numpy as np
from jaxtyping import UInt32

from mtp_jax.engine.programs.rows import DecodeBatch, PrefillBatch
from mtp_jax.engine.scheduler.sequence import Sequence
from mtp_jax.limits import BLOCK, SCRATCH
from mtp_jax.sampling.masks import Mask

Blocks = GenericSequence[tuple[Sequence, int]]
"""Blocks to prefill, each given by its sequence and the position at which it starts."""
PlacedMasks = GenericSequence[tuple[int, int, Mask]]
"""Each is a slot, a position in its window, and the tokens that are allowed there."""
MASK_BATCHES = (8, 96)


def prefill_batch(
    blocks: Blocks, snapshots: GenericSequence[int], size: int, table_width: int
) -> PrefillBatch:
    """`snapshots` holds the row in which to save the state after each block."""
    arrays: dict[str, Any] = {"slots": np.full(size, SCRATCH, np.int32)}
    arrays["tables"] = np.full((size, table_width), SCRATCH, np.int32)
    arrays["tokens"] = np.zeros((size, BLOCK), np.int32)
    arrays["starts"] = np.zeros(size, np.int32)
    arrays["lengths"] = np.zeros(size, np.int32)
    arrays["last"] = np.zeros(size, bool)
    arrays["resumed"] = np.zeros(size, bool)
    arrays["resumed_token"] = np.zeros(size, np.int32)
    arrays["snapshots"] = np.full(size, SCRATCH, np.int32)
    arrays["snapshots"][: len(snapshots)] = snapshots
    for row, (seq, start) in enumerate(blocks):
        end = min(start + BLOCK, seq.num_prefill_tokens)
        arrays["tokens"][row, : end - start] = seq.tokens(start, end)
        arrays["slots"][row] = seq.slot
        arrays["tables"][row, : len(seq.pages)] = seq.pages
        arrays["starts"][row] = start
        arrays["lengths"][row] = end - start
        arrays["last"][row] = end == seq.num_prefill_tokens
        if seq.token_ids:
            arrays["resumed"][row] = True
            arrays["resumed_token"][row] = seq.token_ids[-1]
    return PrefillBatch(**arrays)


def decode_batch(
    seqs: GenericSequence[Sequence],
    k: int,
    scripts: Mapping[int, GenericSequence[int]],
    size: int,
    table_width: int,
    drafted: bool = False,
) -> DecodeBatch:
    """`scripts` holds, by row, drafts that replace the drafter's."""
    table = DecodeBatch.SCRIPT + k
    width = table + table_width
    memory = bytearray(4 * size * width)  # Zeros, which are what `SCRATCH` is.
    words = memoryview(memory).cast("i")  # NumPy would take longer for each row.
    for index, seq in enumerate(seqs):
        own = words[index * width : (index + 1) * width]  # Nothing can spill into another row.
        own[DecodeBatch.SLOT] = seq.slot
        own[DecodeBatch.SNAPSHOT] = seq.claimed_snapshot
        own[table : table + len(seq.pages)] = seq.pages
    words[DecodeBatch.DRAFTED] = drafted
    rows: Any = np.ndarray((size, width), np.int32, memory)
    for row, drafts in scripts.items():
        rows[row, DecodeBatch.SCRIPTED] = True
        rows[row, DecodeBatch.SCRIPT : table] = drafts
    return DecodeBatch(rows, k)


def mask_batches(masks: PlacedMasks) -> Iterator[UInt32[np.ndarray, "N place_and_words"]]:
    """The arguments of `put_masks`. Padding rows allow nothing in the scratch slot."""
    for start in range(0, len(masks), MASK_BATCHES[-1]):
        slots, positions, allowed = zip(*masks[start : start + MASK_BATCHES[-1]], strict=True)
        size = next(size for size in MASK_BATCHES if size >= len(slots))
        rows = np.full((size, 2 + len(allowed[0])), SCRATCH, np.uint32)
        rows[: len(slots), 0] = slots
        rows[: len(slots), 1] = positions
        rows[: len(slots), 2:] = allowed
        yield rows
