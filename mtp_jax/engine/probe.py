"""Raw logits through the engine's own programs.

They borrow a slot and pages, so the engine must be idle and its prefix cache empty.
"""

from collections.abc import Iterator

import numpy as np
from jaxtyping import Float32

from mtp_jax.engine.programs import jitted
from mtp_jax.engine.runner import Runner
from mtp_jax.engine.scheduler.sequence import Seat
from mtp_jax.limits import BLOCK, SCRATCH, pages_for


def logits(runner: Runner, tokens: list[int]) -> Float32[np.ndarray, "T vocab"]:
    result = np.empty((len(tokens), runner.setup.config.vocab_size), np.float32)
    for start, hidden in _prefill(runner, borrow_seat(tokens, spare=0)):
        rows = result[start : start + BLOCK]
        rows[:] = np.asarray(jitted.block_logits(runner.setup, runner.weights, hidden))[: len(rows)]
    return result


def draft_logits(
    runner: Runner, tokens: list[int], depth: int
) -> Float32[np.ndarray, "depth vocab"]:
    """The head's greedy chain when the last of `tokens` has just been emitted."""
    seat = borrow_seat(tokens[:-1], spare=depth)
    for start, hidden in _prefill(runner, seat):
        previous = hidden[min(len(seat.prompt) - start, BLOCK) - 1][None]
    batch = runner.decode_batch([seat], 0, {}, size=1)
    token = tokens[-1]
    chain = []
    for link in range(depth):
        previous, row = runner.run(
            jitted.head_step, batch, link, np.array([token], np.int32), previous
        )
        chain.append(np.asarray(row)[0])
        token = int(chain[-1].argmax())
    return np.stack(chain)


def borrow_seat(tokens: list[int], spare: int) -> Seat:
    seat = Seat(tokens)
    seat.slot = SCRATCH + 1
    seat.pages = [SCRATCH + 1 + page for page in range(pages_for(len(tokens) + spare))]
    return seat


def _prefill(runner: Runner, seat: Seat) -> Iterator[tuple[int, Float32[np.ndarray, "L H"]]]:
    starts = range(0, len(seat.prompt), BLOCK)
    most = runner.capacity.blocks_per_step
    for at in range(0, len(starts), most):
        _, hidden = runner.prefill([(seat, start) for start in starts[at : at + most]])
        yield from zip(starts[at : at + most], np.asarray(hidden), strict=False)
