"""The contexts in which the engine runs the model.

On a mesh, every device builds the same context and runs it on its own shard of the weights.
"""

from jax import Array
from jaxtyping import Float32, Int32

from mtp_jax.engine.programs.backends import DecodeBackend, prefill_backend
from mtp_jax.engine.programs.cache import Cache
from mtp_jax.engine.programs.mixers import DecodeMixers, PrefillMixers
from mtp_jax.engine.programs.state import Setup
from mtp_jax.model.context import ForwardContext
from mtp_jax.model.network import Model


def prefill_context(setup: Setup, cache: Cache) -> ForwardContext:
    mixers = PrefillMixers(setup, cache)
    return ForwardContext(
        positions=cache.rows.flat_positions,
        backend=prefill_backend(setup, cache.rows.live),
        attention=mixers.attention,
        deltanet=mixers.deltanet,
        collectives=setup.collectives,
    )


def decode_context(setup: Setup, cache: Cache) -> ForwardContext:
    mixers = DecodeMixers(setup, cache)
    return ForwardContext(
        positions=cache.rows.flat_positions,
        backend=DecodeBackend(setup, cache.rows.live),
        attention=mixers.attention,
        deltanet=mixers.deltanet,
        collectives=setup.collectives,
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
    previous, _ = cache.rows.lagged(hidden_before, hidden)
    k, v = model.mtp.keys_values(model.embed(tokens, ctx), previous, ctx)
    cache.write_kv(model.config.num_layers, k, v)
