"""Feeds outputs through the engine's prefill, in float32 and under each way to round."""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import Any

import jax
import numpy as np
from jaxtyping import Float32

from mtp_jax.engine.build import build_engine
from mtp_jax.engine.engine import Engine
from mtp_jax.engine.options import Options
from mtp_jax.engine.runner import Runner
from mtp_jax.engine.scheduler.sequence import Seat
from mtp_jax.errors import InputError
from mtp_jax.limits import BLOCK, MAX_DRAFTS, SCRATCH, pages_for
from mtp_jax.oracle.evidence import Evidence, weigh
from mtp_jax.oracle.imitation import Rounding, imitate, roundings
from mtp_jax.oracle.output import Output
from mtp_jax.sampling.logits import Sampler

READING: dict[str, Any] = {"dtype": "float32", "max_num_seqs": 8, "enable_prefix_caching": False}
"""The defaults of an engine that only reads."""


def scoring_options(given: dict[str, Any]) -> Options:
    if (options := Options(**READING | given)).dtype != "float32":
        raise InputError("the oracle runs in float32; the other engine's type is engine_dtype")
    return options


def scoring_engine(options: Options, longest: int, context: int) -> Engine:
    """Its context is a power of two, so that like files find their programs compiled."""
    length = min(max(1 << (longest - 1).bit_length(), 512), context)
    plain: dict[str, Any] = {
        "num_speculative_tokens": 0,
        "speculative_config": None,
        "drafter": None,
    }
    return build_engine(replace(options, max_model_len=options.max_model_len or length, **plain))


def rescore(engine: Engine, outputs: Sequence[Output], precision: str) -> Iterator[Evidence]:
    """Each output needs a token. The engine must be idle, with nothing in its prefix cache."""
    runner = engine.runner
    ways = roundings(precision)
    for group in seated(runner, outputs):
        runs = [hidden_states(runner, group, way) for way in (None, *ways)]
        for output, *hidden in zip(group.values(), *runs, strict=True):
            yield _weigh(engine, output, np.stack(hidden), ways[0])


def seated(runner: Runner, outputs: Sequence[Output]) -> Iterator[dict[Seat, Output]]:
    """In order, as many at a time as there are slots and pages for."""
    group: dict[Seat, Output] = {}
    used = 0
    for output in outputs:
        pages = min(pages_for(output.length + MAX_DRAFTS), runner.capacity.table_width)
        if len(group) == runner.capacity.slots or used + pages > runner.capacity.pages:
            yield group
            group = {}
            used = 0
        seat = Seat(output.prompt + output.tokens[:-1])
        seat.slot = SCRATCH + 1 + len(group)
        seat.pages = [SCRATCH + 1 + used + page for page in range(pages)]
        group[seat] = output
        used = used + pages
    if group:
        yield group


def hidden_states(
    runner: Runner, group: dict[Seat, Output], rounding: Rounding | None = None
) -> list[Float32[np.ndarray, "T H"]]:
    """For each output, the states from which its tokens were drawn."""
    blocks = [(seat, start) for seat in group for start in range(0, len(seat.prompt), BLOCK)]
    size = runner.capacity.blocks_per_step
    kept: dict[Seat, list[np.ndarray]] = {seat: [] for seat in group}
    for at in range(0, len(blocks), size):
        step = blocks[at : at + size]
        prompts = np.zeros(size, np.int32)
        prompts[: len(step)] = [len(group[seat].prompt) for seat, _ in step]
        if rounding is None:
            _, hidden = runner.prefill(step, (), size)
        else:
            hidden = runner.run(imitate, runner.prefill_batch(step, (), size), rounding, prompts)
        for (seat, start), rows, prompt in zip(step, np.asarray(hidden), prompts, strict=False):
            kept[seat].append(rows[max(prompt - 1 - start, 0) : len(seat.prompt) - start].copy())
    return [np.concatenate(rows) for rows in kept.values()]


def _weigh(
    engine: Engine, output: Output, hidden: Float32[np.ndarray, "runs T H"], rounding: Rounding
) -> Evidence:
    runner = engine.runner
    params = output.params
    vocab = engine.frontend.vocab_size
    ends = engine.frontend.end_tokens.union(params.stop_token_ids or ())
    params = replace(params, temperature=0) if output.greedy else params
    sampler = Sampler.of(params, 0, output.prompt, ends, vocab, False)
    count = len(output.tokens)
    blocks = []
    tokens = np.pad(np.array(output.tokens, np.int32), (0, -count % BLOCK))
    hidden = np.pad(hidden, ((0, 0), (0, -count % BLOCK), (0, 0)))
    for start in range(0, count, BLOCK):
        block = slice(start, start + BLOCK)
        counted = sampler.replace(counts=np.bincount(tokens[:start], minlength=vocab).astype("i4"))
        positions = np.arange(BLOCK, dtype=np.int32) + len(output.prompt) + start
        inputs = hidden[:, block], rounding, counted, tokens[block], positions
        blocks.append(jax.device_get(weigh(runner.setup, runner.weights, *inputs)))
    return jax.tree.map(lambda *parts: np.concatenate(parts)[:count], *blocks)
