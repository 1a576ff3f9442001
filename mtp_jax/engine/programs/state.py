"""The state that sequences keep on the device."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from flax import struct
from jax import Array
from jaxtyping import Float32, Int32, PyTree

from mtp_jax.config import ModelConfig
from mtp_jax.drafters.drafting import HEAD, Drafting
from mtp_jax.engine.programs.cache import Cache, DeltaState
from mtp_jax.engine.programs.routes import Routes, empty_routes
from mtp_jax.engine.programs.samplers import Samplers
from mtp_jax.engine.programs.setup import attention_layers
from mtp_jax.limits import BLOCK
from mtp_jax.model.sharding import AXIS
from mtp_jax.ops.attention import FP8_BITS, Pages
from mtp_jax.quant.storage import stored_dtype
from mtp_jax.sampling.logits import Sampler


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
    deltanet: DeltaState
    samplers: Samplers
    drafter: Any

    @property
    def sampler(self) -> Sampler:
        return self.samplers.unpacked()

    @property
    def recurrence(self) -> dict[str, Any]:
        """The fields that prefill carries from block to block, and so that a snapshot saves."""
        return {"hidden": self.hidden, "drafter": self.drafter, "delta": self.deltanet.snapshotted}

    def with_recurrence(self, fields: dict[str, Any]) -> "Slots":
        deltanet = self.deltanet.replace(**fields["delta"])
        return self.replace(hidden=fields["hidden"], drafter=fields["drafter"], deltanet=deltanet)


class State(struct.PyTreeNode):
    """All that persists on the device between steps.

    Its shapes do not depend on the number of drafts, which may change from step to step.
    """

    slots: Slots
    pages: Pages
    draft_pages: Pages | None = None  # A block drafter's cache, under the same page numbers.
    routes: Routes | None = None

    @property
    def pools(self) -> tuple[Pages, Pages | None, Any]:
        return self.pages, self.draft_pages, self.routes

    def with_cache(self, cache: Cache) -> "State":
        """After a prefill that changes nothing else."""
        return self.replace(slots=self.slots.replace(deltanet=cache.deltanet), pages=cache.pages)


def state_specs() -> PyTree[jax.P]:
    """How the state is sharded: by head where it has heads or channels, and otherwise not at all.

    The result is a `State` with a spec in place of each field. The sampler is replicated, so every
    device runs it, and all of them draw the same tokens.
    """
    replicated: Any = jax.P()
    on_axis_2: Any = jax.P(None, None, AXIS)
    slots = Slots(
        length=replicated,
        token=replicated,
        hidden=replicated,
        deltanet=DeltaState.specs(),
        samplers=replicated,
        drafter=replicated,
    )
    return State(slots, pages=on_axis_2, draft_pages=replicated, routes=replicated)


def pool_dtype(config: ModelConfig, dtype: str) -> np.dtype:
    return FP8_BITS if config.kv_scales else stored_dtype(jnp.dtype(dtype))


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

    def pool() -> Array:
        shape = (pages, len(attention_layers(config)), config.kv_heads, BLOCK, config.head_dim)
        return jnp.zeros(shape, pool_dtype(config, dtype))

    draft_pages = None
    if (drafter := drafting.block_drafter) and drafter.cache_shape:
        depth, heads, width = drafter.cache_shape
        shape = (pages, depth, heads, BLOCK, width)
        draft_pages = Pages(*(jnp.zeros(shape, stored_dtype(jnp.dtype(dtype))) for _ in "kv"))

    return State(
        Slots(
            length=jnp.zeros(slots, jnp.int32),
            token=jnp.zeros(slots, jnp.int32),
            hidden=jnp.zeros((rows, 1, config.hidden_size), jnp.float32),
            deltanet=DeltaState.empty(config, slots, snapshots, entries),
            samplers=Samplers.empty(slots, config.vocab_size, entries),
            drafter=drafting.fresh(config, rows),
        ),
        Pages(pool(), pool()),
        draft_pages,
        empty_routes(config, pages),
    )
