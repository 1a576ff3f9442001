"""What requests keep on the device, and the static facts that programs are built from."""

from dataclasses import dataclass
from typing import Any

import jax
import jax.numpy as jnp
from flax import struct
from jax import Array
from jax.sharding import Mesh
from jaxtyping import Float32, Int32

from mtp_jax.config import ModelConfig
from mtp_jax.drafters.drafting import HEAD, Drafting
from mtp_jax.limits import BLOCK, MAX_DRAFTS
from mtp_jax.model.sharding import AXIS
from mtp_jax.ops.attention import Pages
from mtp_jax.ops.delta_step import DeltaLog
from mtp_jax.ops.kernels import Kernels
from mtp_jax.ops.storage import stored_dtype
from mtp_jax.sampling.logits import Sampler


@dataclass(frozen=True)
class Setup:
    """With the shapes of its arguments, this identifies a program."""

    config: ModelConfig  # With one device's share of the heads.
    dtype: str
    kernels: Kernels
    mesh: Mesh | None = None
    drafting: Drafting = HEAD


class Slots(struct.PyTreeNode):
    """What a request holds apart from its pages. The dicts are by layer.

    The arrays of `recurrence` have more rows than there are slots: the prefix cache's snapshots.
    """

    length: Int32[Array, " S"]  # Tokens that the model has read.
    token: Int32[Array, " S"]  # The next to read, at position `length`: the last one emitted.
    hidden: Float32[Array, "S 1 H"]  # The backbone's output at position `length - 1`.
    pending: Int32[
        Array, " S"
    ]  # Accepted entries of `log` that `recurrent_state` does not hold yet.
    recurrent_state: dict[int, Float32[Array, "S Hv V K"]]
    log: dict[int, DeltaLog]
    conv: dict[int, Float32[Array, "S history C"]]
    sampler: Sampler
    drafter: Any

    @property
    def recurrence(self) -> dict[str, Any]:
        """All that prefill carries from one block to the next, but for the pages."""
        return {
            name: getattr(self, name) for name in ("hidden", "recurrent_state", "conv", "drafter")
        }


class State(struct.PyTreeNode):
    """Its shapes do not depend on the number of drafts, which may change from step to step."""

    slots: Slots
    pages: dict[int, Pages]  # By layer; the head's layer follows the backbone's last.


def state_specs() -> State:
    """What belongs to heads is divided as they are. Every device holds the rest, and samples."""
    whole: Any = jax.P()
    second: Any = jax.P(None, AXIS)
    third: Any = jax.P(None, None, AXIS)
    return State(
        Slots(whole, whole, whole, whole, second, third, third, whole, whole), pages=second
    )


def empty_state(
    config: ModelConfig,
    dtype: str,
    slots: int,
    pages: int,
    snapshots: int,
    drafting: Drafting = HEAD,
) -> State:
    """A device's state with that many slots and pages, the scratch ones included."""
    entries = MAX_DRAFTS + 1
    rows = slots + snapshots
    recurrent = [layer for layer, full in enumerate(config.full_attention) if not full]
    attending = [
        layer for layer, full in enumerate((*config.full_attention, config.has_head)) if full
    ]
    keys = (config.key_heads, config.key_dim)
    values = (config.value_heads, config.value_dim)

    def floats(*shape: int) -> Array:
        return jnp.zeros(shape, jnp.float32)

    def pool() -> Array:
        shape = (pages, config.kv_heads, BLOCK, config.head_dim)
        return jnp.zeros(shape, stored_dtype(jnp.dtype(dtype)))

    return State(
        Slots(
            length=jnp.zeros(slots, jnp.int32),
            token=jnp.zeros(slots, jnp.int32),
            hidden=floats(rows, 1, config.hidden_size),
            pending=jnp.zeros(slots, jnp.int32),
            recurrent_state={layer: floats(rows, *values, config.key_dim) for layer in recurrent},
            log={
                layer: DeltaLog(
                    floats(slots, entries, config.value_heads),
                    floats(slots, entries, *keys),
                    floats(slots, entries, *values),
                )
                for layer in recurrent
            },
            conv={
                layer: floats(rows, config.conv_width - 1, config.conv_channels)
                for layer in recurrent
            },
            sampler=Sampler.empty(slots, config.vocab_size),
            drafter=drafting.fresh(config, rows),
        ),
        {layer: Pages(pool(), pool()) for layer in attending},
    )
