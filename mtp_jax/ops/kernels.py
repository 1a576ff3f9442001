"""The choice between the XLA and the Pallas form of each operation."""

import warnings
from dataclasses import dataclass
from functools import partial

import jax

from mtp_jax.config import ModelConfig
from mtp_jax.ops.delta_step import DeltaStep, delta_step

MEMORY_TILE = 64
"""Rows of a head's recurrent memory that one Pallas program holds."""


@dataclass(frozen=True)
class Kernels:
    """Which forms a program is built from. Hashable, so it can key the program."""

    pallas: bool = False
    interpret: bool = False

    @property
    def delta_step(self) -> DeltaStep:
        if not self.pallas:
            return delta_step
        from mtp_jax.ops.delta_step_pallas import delta_step_pallas

        return partial(delta_step_pallas, interpret=self.interpret)


def choose_kernels(wanted: str, config: ModelConfig) -> Kernels:
    """`auto` takes Pallas on a GPU that can run it. `pallas` never falls back."""
    on_gpu = jax.default_backend() == "gpu"
    obstacle = _obstacle(config, on_gpu)
    if wanted == "pallas" and obstacle:
        raise ValueError(f"kernels='pallas' needs {obstacle}")
    if on_gpu:
        warnings.warn(
            "XLA's GPU matmuls choose their algorithm by row count, so on a GPU the output may "
            "depend on the batch and on the number of drafts",
            stacklevel=2,
        )
    pallas = wanted == "pallas" or (wanted == "auto" and on_gpu and not obstacle)
    return Kernels(pallas, interpret=pallas and not on_gpu)


def _obstacle(config: ModelConfig, on_gpu: bool) -> str | None:
    if jax.__version_info__ < (0, 11, 2):
        return f"jax 0.11.2 or newer, on Python 3.12 or newer; this is jax {jax.__version__}"
    if on_gpu and not jax.devices()[0].compute_capability.startswith("9."):
        return f"a Hopper GPU, not {jax.devices()[0].device_kind}"
    if config.value_dim % MEMORY_TILE or config.key_dim % 8:
        return (
            f"a linear_value_head_dim that is a multiple of {MEMORY_TILE} and a "
            f"linear_key_head_dim that is one of 8, not {config.value_dim} and {config.key_dim}"
        )
    return None
