"""The kernels' tile sizes and pipeline depths, in one table by card and shape.

An entry decides how work is shared out and never the order of a sum, so it cannot change a result.
`mtp-jax doctor --only tune` times the alternatives on a card, and prints rows to put first here.
The present rows were chosen from the compiler's reports, and have not been timed on any card.

This module does not import Pallas.
"""

from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from math import inf
from typing import NamedTuple

import jax

from mtp_jax.ops.pallas import architecture


class Tiling(NamedTuple):
    """What one program of a kernel works on."""

    tokens: int = 1  # In a matmul's tile.
    width: int = 64  # The outputs of a matmul, the values' columns, or the rows of a head's state.
    stages: int = 1  # The depth of its pipeline, as far as shared memory allows.
    warpgroups: int = 1  # Those that compute. A pipeline for several has one more, which loads.


class Entry(NamedTuple):
    """The first row that matches a launch applies to it."""

    kernel: str
    up_to: float  # The largest size of launch that it matches. `TABLE` says what is counted.
    tiling: Tiling | None
    card: str = ""  # A part of the device's name. The default matches every card.
    shape: tuple[int, ...] = ()  # The default matches every shape.
    instruction: str = ""  # That of the tensor cores, "wgmma" or "mma". The default matches both.


_for_mma = partial(Entry, instruction="mma")  # Both of its operands take registers.

TABLE = (
    # The size is the number of tokens, and the shape is (inputs, outputs).
    _for_mma("linear", 8, Tiling(8, 64, stages=3)),
    _for_mma("linear", 16, Tiling(16, 64, stages=3)),
    _for_mma("linear", 32, Tiling(32, 64, stages=3)),
    _for_mma("linear", inf, Tiling(64, 64, stages=2)),
    Entry("linear", 8, Tiling(8, 64, stages=6)),
    Entry("linear", 16, Tiling(16, 64, stages=6)),
    Entry("linear", 32, Tiling(32, 64, stages=6)),
    Entry("linear", 64, Tiling(64, 64, stages=4)),
    Entry("linear", 256, Tiling(128, 64, stages=2)),
    Entry("linear", inf, Tiling(192, 128, stages=3, warpgroups=2)),
    # These two hold a second sum for each output: that of its gate, or that of the earlier splits.
    _for_mma("gated_linear", 8, Tiling(8, 64, stages=2)),
    _for_mma("gated_linear", 16, Tiling(16, 64, stages=2)),
    _for_mma("gated_linear", 32, Tiling(32, 64, stages=2)),
    _for_mma("gated_linear", inf, Tiling(64, 64, stages=2)),
    _for_mma("folded_linear", inf, Tiling(64, 64, stages=2)),
    Entry("gated_linear", 8, Tiling(8, 64, stages=5)),
    Entry("gated_linear", 16, Tiling(16, 64, stages=5)),
    Entry("gated_linear", 32, Tiling(32, 64, stages=4)),
    Entry("gated_linear", 64, Tiling(64, 64, stages=3)),
    Entry("gated_linear", 256, Tiling(128, 64, stages=4, warpgroups=2)),
    Entry("gated_linear", inf, Tiling(192, 64, stages=3, warpgroups=2)),
    Entry("folded_linear", inf, Tiling(128, 128, stages=4, warpgroups=2)),
    # The same for a mixture, whose shape is (experts, hidden size, an expert's width). With so few
    # tokens, each choice of an expert gets its own programs. None leaves the work to "experts".
    _for_mma("expert_choices", 8, Tiling(1, 64, stages=2)),
    Entry("expert_choices", 2, Tiling(1, 64, stages=6)),
    Entry("expert_choices", 8, Tiling(1, 128, stages=3)),
    Entry("expert_choices", inf, None),
    # The size is the average expert's tokens. If experts are chosen at random, at most about one in
    # ten has more tokens than its tile holds, and so is read twice.
    _for_mma("experts", 5, Tiling(8, 64, stages=2)),
    _for_mma("experts", 12, Tiling(16, 64, stages=2)),
    _for_mma("experts", 26, Tiling(32, 64, stages=2)),
    _for_mma("experts", inf, Tiling(64, 64, stages=2)),
    Entry("experts", 5, Tiling(8, 64, stages=3)),
    Entry("experts", 12, Tiling(16, 64, stages=3)),
    Entry("experts", 26, Tiling(32, 64, stages=3)),
    Entry("experts", 55, Tiling(64, 64, stages=3)),
    Entry("experts", 85, Tiling(96, 128, stages=4, warpgroups=2)),
    Entry("experts", 115, Tiling(128, 128, stages=4, warpgroups=2)),
    Entry("experts", inf, Tiling(192, 128, stages=3, warpgroups=2)),
    # The size is the number of sequences times their value heads, and the shape is (value heads,).
    Entry("delta_step", 48, Tiling(width=32)),
    Entry("delta_step", 96, Tiling(width=64)),
    Entry("delta_step", inf, Tiling(width=128)),
    # The size is the number of sequences or of blocks, and the shape is (KV heads, their width).
    # Each 128 columns of the width have a warpgroup, and these share the keys that are loaded.
    Entry("decode_attention", 1, Tiling(width=64, stages=2)),
    Entry("decode_attention", inf, Tiling(width=256, stages=2)),
    Entry("prefill_attention", inf, Tiling(width=256, stages=2)),
)


class _Setting(NamedTuple):
    card: str | None = None  # By default, the name of the first device.
    table: tuple[Entry, ...] = TABLE


# JAX keeps what it traces under different values of this apart.
_setting = jax.make_user_context(_Setting())


def row_for(kernel: str, size: float, shape: tuple[int, ...]) -> Entry:
    card = _setting.value.card or jax.devices()[0].device_kind
    instruction = "wgmma" if architecture.target().has_wgmma else "mma"
    return next(
        row
        for row in _setting.value.table
        if row.kernel == kernel and size <= row.up_to and row.card in card
        if row.shape in ((), shape) and row.instruction in ("", instruction)
    )


def tiling_of(kernel: str, size: float, shape: tuple[int, ...]) -> Tiling | None:
    return row_for(kernel, size, shape).tiling


def required_tiling(kernel: str, size: float, shape: tuple[int, ...]) -> Tiling:
    tiling = tiling_of(kernel, size, shape)
    if tiling is None:
        raise ValueError(f"a row of the tuning table for {kernel} has no tiling")
    return tiling


@contextmanager
def overriding(*rows: Entry, card: str | None = None) -> Iterator[None]:
    """Trace with these rows put first, and as if on this card."""
    before = _setting.value
    with _setting(_Setting(card or before.card, rows + before.table)):
        yield
