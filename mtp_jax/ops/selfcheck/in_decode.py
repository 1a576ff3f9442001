"""Reruns the prompt of a prefill's case through decode steps, which must give the same bits.

Each step reads a window of four tokens and keeps three, as if its last draft were rejected.
"""

from functools import partial
from typing import Any

import jax
import numpy as np
from jax import lax
from jaxtyping import Int32

from mtp_jax.limits import BLOCK
from mtp_jax.ops import Numerics
from mtp_jax.ops.delta_rule import DeltaRows
from mtp_jax.ops.kernels import Kernels
from mtp_jax.ops.selfcheck import inputs
from mtp_jax.ops.selfcheck.case import Rerun
from mtp_jax.ops.selfcheck.inputs import LAYER, DeltaShape

_WINDOW = 4
_KEPT = 3


def attention_rerun(
    arrays: tuple[Any, ...], rows: list[int], first: int, numerics: Numerics
) -> Rerun:
    """`arrays` go to `attention_step`, and `rows` are the consecutive blocks of one prompt.

    Each decode has a row of padding after the prompt's.
    """
    pages, layer, gates, x, tables, starts, lengths = arrays
    tokens = _tokens_of(rows, lengths)
    windows = _windows(len(tokens))
    padded = np.tile(tokens.take(windows, mode="clip"), 2)
    turns, heads = jax.tree.map(lambda y: y[padded], (gates.turns, x))
    is_live = np.array([1, 0], np.int32)
    steps = turns, heads, (starts[rows[0]] + windows[:, :1]) * is_live
    positions = starts[rows[0]] + np.arange(len(tokens))
    written = tables[rows[0], positions // BLOCK], LAYER, slice(None), positions % BLOCK
    attending = np.flatnonzero(positions >= first)

    def select(indices: np.ndarray, result: Any) -> list[np.ndarray]:
        pages, out = result
        return [pages.keys[written], pages.values[written], out[indices]]

    return Rerun(
        (pages, layer, gates, tables[rows[0]] * is_live[:, None], _WINDOW * is_live, steps),
        in_case=partial(select, tokens[attending]),
        in_rerun=partial(select, attending),
        decode=partial(_attention_steps, first, numerics),
    )


def _attention_steps(first: int, numerics: Numerics, kernels: Kernels, *arrays: Any) -> Any:
    pages, layer, gates, tables, lengths, steps = arrays

    def one_step(pages: Any, step: Any) -> Any:
        turns, x, starts = step
        own_gates = gates.replace(turns=turns)
        pages, out = kernels.attention_step(
            pages, layer, own_gates, x, tables, starts, lengths, first, numerics
        )
        return pages, out[:_KEPT]

    pages, out = lax.scan(one_step, pages, steps)
    return pages, out.reshape(-1, *out.shape[2:])


def delta_rerun(arrays: tuple[Any, ...], rows: list[int], shape: DeltaShape) -> Rerun:
    """`arrays` go to `delta_prefill`, and `rows` are the consecutive blocks of one prompt.

    Decode runs in slot 1. It takes snapshots after the first block and after the last token, in the
    rows where prefill leaves those states.
    """
    recurrent_state, layer, blocks, history, gates, x = arrays
    tokens = _tokens_of(rows, blocks.lengths)
    windows = _windows(len(tokens))
    in_blocks = np.divmod(tokens.take(windows[:, None], mode="clip"), BLOCK)
    saved = {BLOCK: blocks.snapshots[rows[0]], len(tokens): blocks.slots[rows[0]]}
    ones: Any = np.ones_like(windows[:, :1])
    snapshots = 0 * ones
    to_boundary = BLOCK * ones
    for count, row in saved.items():
        step, column = np.nonzero(windows == count - 1)
        snapshots[step] = row
        to_boundary[step, 0] = column + 1
    pending: Any = np.minimum(windows[:, :1], _KEPT)
    each_step = DeltaRows(ones, pending, _WINDOW * ones, snapshots, to_boundary)
    steps = each_step, jax.tree.map(lambda y: y[in_blocks], x)

    state = np.full_like(recurrent_state, np.nan)
    state[1] = recurrent_state[blocks.slots[rows[0]]]
    tail = inputs.delta_tail(len(state), history.shape[1], _WINDOW + 1, shape)
    tail.qkv[1] = history[rows[0]]
    unwritten = inputs.unwritten_windows(1, _WINDOW, shape)

    def select(indices: Any, result: Any) -> list[np.ndarray]:
        state, out = result
        return [state[list(saved.values()), LAYER], out[indices]]

    return Rerun(
        (state, inputs.stacked(tail), unwritten, layer, gates, steps),
        in_case=partial(select, np.divmod(tokens, BLOCK)),
        in_rerun=partial(select, np.divmod(np.arange(len(tokens)), _KEPT)),
        decode=_delta_steps,
    )


def _delta_steps(kernels: Kernels, *arrays: Any) -> Any:
    state, tail, windows, layer, gates, steps = arrays

    def one_step(carry: Any, step: Any) -> Any:
        rows, x = step
        state, tail, windows = carry
        state, windows, out = kernels.delta_step(state, tail, windows, layer, rows, gates, x)
        tail = kernels.delta_keep(tail, windows, rows, rows.widths - (_WINDOW - _KEPT))
        return (state, tail, windows), out[0]

    (state, _, _), out = lax.scan(one_step, (state, tail, windows), steps)
    return state, out


def _tokens_of(rows: list[int], lengths: Int32[np.ndarray, " N"]) -> Int32[np.ndarray, " tokens"]:
    """The indices of these blocks' live tokens among all the tokens of the prefill."""
    return np.concatenate([row * BLOCK + np.arange(lengths[row]) for row in rows], dtype=np.int32)


def _windows(tokens: int) -> Int32[np.ndarray, "steps W"]:
    """The tokens that each step reads. The last window may run past the end."""
    return np.add.outer(np.arange(0, tokens, _KEPT), np.arange(_WINDOW), dtype=np.int32)
