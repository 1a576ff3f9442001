"""The least time that a decode step can take: the bytes it must move, at the memory's speed."""

import timeit
from collections.abc import Callable

import jax
import jax.numpy as jnp
import numpy as np

from mtp_jax.config import Mixture
from mtp_jax.engine.capacity import size_in_bytes
from mtp_jax.engine.runner import Runner
from mtp_jax.ops import BLOCK


def read_bandwidth(size: int = 1 << 30) -> float:
    """Bytes per second, by the fastest of a few ways to read an array that no cache holds."""
    matrix = jnp.ones((size // 4 // 4096, 4096), jnp.float32)
    row_sums = jax.jit(lambda x: x.sum(1))
    readers: list[Callable[[], object]] = [lambda: row_sums(matrix).block_until_ready()]
    if jax.default_backend() == "cpu":
        readers.append(lambda: np.asarray(matrix) @ np.ones(4096, np.float32))
    return size / min(min(timeit.repeat(read, number=1, repeat=5)) for read in readers)


def step_bytes(runner: Runner, batch: int, k: int, context: float) -> float:
    """Weights read once a pass, recurrent memory read and written, and live keys and values.

    Experts count as often as they would be read if tokens chose them evenly.
    """
    config, weights, state = runner.setup.config, runner.weights, runner.state
    mixture = next((mlp for mlp in config.mlps if isinstance(mlp, Mixture)), None)
    passed_over = 1 - mixture.experts_per_token / mixture.experts if mixture else 0
    output = weights.get("lm_head.weight", weights["embed_tokens.weight"]).nbytes

    def one_pass(prefix: str, tokens: int, attending: int) -> float:
        layers = sum(
            array.nbytes * (1 - passed_over**tokens if ".experts." in path else 1)
            for path, array in weights.items()
            if path.startswith(prefix)
        )
        pool = size_in_bytes(next(iter(state.pages.values()), ()))
        cache = pool / (runner.capacity.pages + 1) * context / BLOCK
        return layers + output + batch * attending * cache

    memory = size_in_bytes(state.slots.memory) / (runner.capacity.slots + 1)
    verify = one_pass("layers.", batch * (k + 1), sum(config.full_attention))
    return verify + k * one_pass("mtp.", batch, 1) + 2 * batch * memory
