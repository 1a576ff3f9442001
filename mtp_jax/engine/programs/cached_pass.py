"""The context for logits alone, under the name that `oracle/evidence.py` imports."""

import jax.numpy as jnp
from jax import Array

from mtp_jax.engine.programs.backends import prefill_backend
from mtp_jax.engine.programs.state import Setup
from mtp_jax.model.context import ForwardContext


def InvariantPass(setup: Setup, positions: Array) -> ForwardContext:
    backend = prefill_backend(setup, jnp.ones((1, len(positions)), bool))
    return ForwardContext(positions, backend, collectives=setup.collectives)
