"""The batches that the programs are given, and where each token of a forward pass belongs."""

import jax.numpy as jnp
from flax import struct
from jax import Array, lax
from jaxtyping import Bool, Float32, Int32, Shaped

from mtp_jax.limits import BLOCK, SCRATCH


class Rows:
    """The layout of a forward pass's tokens, which the model sees as one flat axis.

    Row i holds `lengths[i]` consecutive tokens of one sequence, from position `starts[i]`, padded
    to `width`. In prefill a row is a block of a prompt. In decode it is a window: the last token
    emitted, then the drafts. Rows of length 0 come last, and point at the scratch slot and page.
    """

    def __init__(
        self,
        slots: Int32[Array, " rows"],
        tables: Int32[Array, "rows M"],
        starts: Int32[Array, " rows"],
        lengths: Int32[Array, " rows"],
        width: int,
        snapshots: Int32[Array, " rows"] | int = SCRATCH,
    ) -> None:
        self.slots = slots
        self.tables = tables
        self.starts = starts
        self.lengths = lengths
        self.width = width
        # A row that reaches the end of a block saves the recurrent state there as a snapshot.
        to_boundary = BLOCK - starts % BLOCK
        self.to_boundary = jnp.minimum(to_boundary, width)
        self.snapshots = jnp.where(to_boundary <= lengths, snapshots, SCRATCH)
        self.positions = starts[:, None] + jnp.arange(width)
        self.flat_positions = self.positions.ravel()
        self.live = jnp.arange(width) < lengths[:, None]  # False for padding.

    @property
    def are_blocks(self) -> bool:
        """Whether this is a prefill. A window is always narrower than a block."""
        return self.width == BLOCK

    def by_row(self, x: Shaped[Array, "T *rest"]) -> Shaped[Array, "rows width *rest"]:
        return x.reshape(*self.positions.shape, *x.shape[1:])

    def previous(
        self, before: Float32[Array, "rows 1 C"], x: Float32[Array, "T C"]
    ) -> Float32[Array, "T C"]:
        """Return `x` delayed by one token. `before` holds the value that precedes each row."""
        return jnp.concatenate([before, self.by_row(x)[:, :-1]], axis=1).reshape(x.shape)

    def carry(
        self, tails: Float32[Array, "S *layers n C"], x: Float32[Array, "T C"], *layer: Array
    ) -> tuple[Float32[Array, "S *layers n C"], Float32[Array, "rows n C"]]:
        """Carry the last n values of `x` from each block of a prefill to the next.

        `tails` holds each slot's last n values from earlier steps. Return the updated `tails`, and
        the n values before each block: zeros at the start of a prompt, the end of the preceding
        block if that is in this step too, and otherwise the slot's tail. If `tails` has an axis
        of layers, `layer` is the index along it.
        """
        blocks = self.by_row(x)
        index = jnp.arange(len(self.slots))
        count = tails.shape[-2]
        same_slot = self.slots[:, None] == self.slots
        follows = same_slot & (self.starts[:, None] == self.starts + BLOCK)  # Row i follows row j.
        stored = tails[self.slots[:, None], *layer, jnp.arange(count)]
        history = jnp.where(
            follows.any(1)[:, None, None],
            blocks[follows.argmax(1), -count:],
            jnp.where(self.starts[:, None, None] > 0, stored, 0),
        )
        latest = self.lengths[:, None] + jnp.arange(count)
        tail = jnp.concatenate([history, blocks], axis=1)[index[:, None], latest]
        # Without the barrier XLA may compute all tails last, and hold every layer's `x` until then.
        tail, history = lax.optimization_barrier((tail, history))
        slot_if_last = jnp.where(follows.any(0), SCRATCH, self.slots)
        return tails.at[jnp.stack([slot_if_last, self.snapshots]), *layer].set(tail), history


def window_rows(
    lengths: Int32[Array, " S"],
    slots: Int32[Array, " B"],
    tables: Int32[Array, "B M"],
    offset: Int32[Array, ""] | Int32[Array, " B"] | int,
    width: int,
    snapshots: Int32[Array, " B"] | int = SCRATCH,
) -> Rows:
    """The rows of a decode: `width` tokens of each sequence, from `offset` past its length."""
    live = slots != SCRATCH
    starts = jnp.where(live, lengths[slots] + offset, 0)
    return Rows(slots, tables, starts, live * width, width, snapshots)


class PrefillBatch(struct.PyTreeNode):
    """N blocks of up to 64 tokens.

    Each block belongs to one prompt, and starts at a multiple of 64 in it. The blocks of a prompt
    are in order.
    """

    tokens: Int32[Array, "N L"]
    slots: Int32[Array, " N"]
    tables: Int32[Array, "N M"]
    starts: Int32[Array, " N"]
    lengths: Int32[Array, " N"]  # 0 for the padding blocks, which come last.
    last: Bool[Array, " N"]  # Whether the prompt ends in this block.
    snapshots: Int32[Array, " N"]  # Where to save the recurrent state after the block, or scratch.
    # A sequence that was preempted has already emitted the token after its last block.
    resumed: Bool[Array, " N"]
    resumed_token: Int32[Array, " N"]

    def rows(self) -> Rows:
        return Rows(self.slots, self.tables, self.starts, self.lengths, BLOCK, self.snapshots)


class DecodeBatch(struct.PyTreeNode):
    """The sequences to advance. Padding rows come last, and name the scratch slot and page.

    It is one array, so that it takes one transfer. A kernel gets only slices, which XLA keeps in
    its own memory. If the kernel read the array itself, its CUDA graph would need updating whenever
    that moved.
    """

    SLOT, SNAPSHOT, SCRIPTED, DRAFTED, SCRIPT = range(5)  # The columns. The table comes last.

    words: Int32[Array, "B columns"]
    k: int = struct.field(pytree_node=False)

    @property
    def slots(self) -> Int32[Array, " B"]:
        return self.words[:, self.SLOT]

    @property
    def snapshots(self) -> Int32[Array, " B"]:
        """Where to save the recurrent state if the window reaches a block's end, or scratch."""
        return self.words[:, self.SNAPSHOT]

    @property
    def script(self) -> Int32[Array, "B k"]:
        """Drafts to use instead of the drafter's."""
        return self.words[:, self.SCRIPT : self.SCRIPT + self.k]

    @property
    def scripted(self) -> Bool[Array, " B"]:
        """Which rows use `script`."""
        return self.words[:, self.SCRIPTED] != 0

    @property
    def drafted(self) -> Bool[Array, ""]:
        """Whether `script` holds what `draft` has just returned, so that drafting is a waste."""
        return self.words[0, self.DRAFTED] != 0

    @property
    def tables(self) -> Int32[Array, "B M"]:
        return self.words[:, self.SCRIPT + self.k :]
