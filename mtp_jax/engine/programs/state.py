"""The state that sequences keep on the device, and the static setup of a program."""

from dataclasses import dataclass
from typing import Any

import jax
import jax.numpy as jnp
from flax import struct
from jax import Array
from jax.sharding import Mesh
from jaxtyping import Float32, Int32, PyTree

from mtp_jax.config import ModelConfig
from mtp_jax.drafters.drafting import HEAD, Drafting
from mtp_jax.limits import BLOCK
from mtp_jax.model.collectives import Collectives
from mtp_jax.model.sharding import AXIS
from mtp_jax.ops import Numerics
from mtp_jax.ops.attention import FP8_BITS, Pages
from mtp_jax.ops.delta_step import DeltaLog
from mtp_jax.ops.kernels import Kernels
from mtp_jax.quant.storage import stored_dtype
from mtp_jax.sampling.logits import Sampler


@dataclass(frozen=True)
class Setup:
    """A program's static argument. With the shapes of the other arguments, it keys compilation."""

    config: ModelConfig  # Of one device's shard: it has only that device's heads.
    dtype: str
    kernels: Kernels
    mesh: Mesh | None = None
    drafting: Drafting = HEAD

    @property
    def collectives(self) -> Collectives:
        return Collectives(sharded=self.mesh is not None)

    @property
    def numerics(self) -> Numerics:
        return Numerics(exact=self.dtype == "float32")

    @property
    def unrolls_loops(self) -> bool:
        """A loop would run on the host, and so cut the step's one CUDA graph in pieces."""
        return self.kernels.gpu and bool(self.kernels.pallas)


def recurrent_layers(config: ModelConfig) -> list[int]:
    """The layers along the layer axis of the DeltaNets' state."""
    return [layer for layer, full in enumerate(config.full_attention) if not full]


def attention_layers(config: ModelConfig) -> list[int]:
    """The layers along the layer axis of the KV cache. The MTP head's is `config.num_layers`."""
    full_attention = [*config.full_attention, config.has_head]
    return [layer for layer, full in enumerate(full_attention) if full]


class Slots(struct.PyTreeNode):
    """Everything that a sequence holds apart from its KV pages, with a row for each slot.

    The arrays of `recurrence` have further rows after the slots, which hold the prefix cache's
    snapshots.
    """

    # How many tokens the model has read.
    length: Int32[Array, " S"]
    # The last token emitted. The model reads it next, at position `length`.
    token: Int32[Array, " S"]
    # The target model's hidden state at position `length - 1`.
    hidden: Float32[Array, "state_rows 1 H"]
    # How many entries of `log` were accepted, and have yet to be applied to `recurrent_state`.
    pending: Int32[Array, " S"]
    recurrent_state: Float32[Array, "state_rows layers Hv V K"]
    # Each DeltaNet's updates from the last decode window.
    log: DeltaLog
    # The latest inputs of each DeltaNet's convolution.
    conv: Float32[Array, "state_rows layers history C"]
    sampler: Sampler
    drafter: Any

    @property
    def recurrence(self) -> dict[str, Any]:
        """The fields that prefill carries from block to block, and so that a snapshot saves."""
        return {
            "hidden": self.hidden,
            "recurrent_state": self.recurrent_state,
            "conv": self.conv,
            "drafter": self.drafter,
        }


class State(struct.PyTreeNode):
    """All that persists on the device between steps.

    Its shapes do not depend on the number of drafts, which may change from step to step.
    """

    slots: Slots
    pages: Pages
    draft_pages: Pages | None = None  # A block drafter's cache, under the same page numbers.

    @property
    def pools(self) -> tuple[Pages, Pages | None]:
        return self.pages, self.draft_pages


def state_specs() -> PyTree[jax.P]:
    """How the state is sharded: by head where it has heads or channels, and otherwise not at all.

    The result is a `State` with a spec in place of each field. The sampler is replicated, so every
    device runs it, and all of them draw the same tokens.
    """
    replicated: Any = jax.P()
    on_axis_2: Any = jax.P(None, None, AXIS)
    on_axis_3: Any = jax.P(None, None, None, AXIS)
    slots = Slots(
        length=replicated,
        token=replicated,
        hidden=replicated,
        pending=replicated,
        recurrent_state=on_axis_2,
        log=on_axis_3,
        conv=on_axis_3,
        sampler=replicated,
        drafter=replicated,
    )
    return State(slots, pages=on_axis_2, draft_pages=replicated)


def empty_state(
    config: ModelConfig,
    dtype: str,
    slots: int,
    pages: int,
    snapshots: int,
    drafting: Drafting = HEAD,
) -> State:
    """One device's shard of an empty state. `slots` and `pages` include the scratch ones."""
    entries = drafting.room + 1
    rows = slots + snapshots
    layers = len(recurrent_layers(config))

    def floats(*shape: int) -> Array:
        return jnp.zeros(shape, jnp.float32)

    def pool() -> Array:
        shape = (pages, len(attention_layers(config)), config.kv_heads, BLOCK, config.head_dim)
        return jnp.zeros(shape, FP8_BITS if config.kv_scales else stored_dtype(jnp.dtype(dtype)))

    draft_pages = None
    if drafting.block and drafting.block.cache_shape:
        depth, heads, width = drafting.block.cache_shape
        shape = (pages, depth, heads, BLOCK, width)
        draft_pages = Pages(*(jnp.zeros(shape, stored_dtype(jnp.dtype(dtype))) for _ in "kv"))

    return State(
        Slots(
            length=jnp.zeros(slots, jnp.int32),
            token=jnp.zeros(slots, jnp.int32),
            hidden=floats(rows, 1, config.hidden_size),
            pending=jnp.zeros(slots, jnp.int32),
            recurrent_state=floats(
                rows, layers, config.value_heads, config.value_dim, config.key_dim
            ),
            log=DeltaLog(
                floats(slots, layers, entries, config.value_heads),
                floats(slots, layers, entries, config.key_heads, config.key_dim),
                floats(slots, layers, entries, config.value_heads, config.value_dim),
            ),
            conv=floats(rows, layers, config.conv_width - 1, config.conv_channels),
            sampler=Sampler.empty(slots, config.vocab_size, entries),
            drafter=drafting.fresh(config, rows),
        ),
        Pages(pool(), pool()),
        draft_pages,
    )
