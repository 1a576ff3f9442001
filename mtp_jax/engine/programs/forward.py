"""The context in which both prefill and decode run the model.

On a mesh, every device builds the same context and runs it on its own shard of the weights.
"""

from jax import Array
from jaxtyping import Float32, Int32

from mtp_jax.engine.programs.backend import FusedBackend
from mtp_jax.engine.programs.cache import Cache
from mtp_jax.engine.programs.mixers import Mixers
from mtp_jax.engine.programs.state import Setup
from mtp_jax.model.context import ForwardContext
from mtp_jax.model.loops import LayerCursor
from mtp_jax.model.network import Model


def engine_context(setup: Setup, cache: Cache) -> ForwardContext:
    mixers = Mixers(setup, cache)
    return ForwardContext(
        positions=cache.rows.flat_positions,
        backend=FusedBackend(setup, cache.rows.live),
        attention=mixers.attention,
        deltanet=mixers.deltanet,
        collectives=setup.collectives,
        loop=cache.unrolled_loop if setup.unrolls_loops else cache.loop,
    )


def write_mtp_kv(
    model: Model,
    ctx: ForwardContext,
    cache: Cache,
    tokens: Int32[Array, " T"],
    hidden: Float32[Array, "T H"],
    hidden_before: Float32[Array, "rows 1 H"],
) -> None:
    """Write the MTP head's KV entry i, from token i and the target model's hidden state at i - 1.

    `hidden_before` is the hidden state that precedes each row.
    """
    if not model.config.has_head:
        return
    previous = cache.rows.previous(hidden_before, hidden)
    k, v = model.mtp.keys_values(model.embed(tokens, ctx), previous, ctx)
    cache.write_kv(LayerCursor(model.config.num_layers), k, v)
