"""A DFlash drafter's folder: `config.json`, and its tensors as safetensors."""

import json
import os
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from mtp_jax.checkpoint.contents import list_tensors
from mtp_jax.checkpoint.convert import write_safetensors
from mtp_jax.checkpoint.folder import SINGLE_FILE, demo_folder, find_folder, read_json
from mtp_jax.checkpoint.tensors import Tensor
from mtp_jax.config import ModelConfig
from mtp_jax.drafters.dflash.config import (
    ID_OFFSETS,
    OUTPUT_MATRIX,
    DFlashConfig,
    parse_dflash_config,
)
from mtp_jax.drafters.dflash.drafter import PREDECESSORS, SUCCESSORS
from mtp_jax.drafters.dflash.speculators import UNUSED_TENSORS, is_speculators
from mtp_jax.errors import CheckpointError, InputError
from mtp_jax.quant.base import FLOAT_TENSORS
from mtp_jax.utils.atomic import new_folder

_MASK_EMBEDDING = "mask_embedding.pt"  # vLLM reads this in place of the mask token's embedding.


@dataclass(frozen=True)
class DFlashSource:
    """A folder or a hub id. None stands for the demo's drafter."""

    model: str | os.PathLike[str] | None
    revision: str | None = None

    def folder(self, *, weights: bool) -> Path:
        model = demo_folder("demo_dflash") if self.model is None else self.model
        return find_folder(
            model,
            revision=self.revision,
            weights=weights,
            check=_read_config,
            also=[_MASK_EMBEDDING],
        )

    def config(self, target: ModelConfig) -> DFlashConfig:
        return _read_config(self.folder(weights=False), target)

    def tensors(self, config: DFlashConfig) -> dict[str, Tensor]:
        """Check every tensor's name, shape and type. No matrix is read."""
        folder = self.folder(weights=True)
        tensors = list_tensors(folder)
        for name in (PREDECESSORS, SUCCESSORS):  # transformers saves them with a suffix.
            if name not in tensors and f"{name}.weight" in tensors:
                tensors[name] = tensors.pop(f"{name}.weight")
        shapes = config.tensor_shapes
        if is_speculators(read_json(folder / "config.json")):
            for name in {*UNUSED_TENSORS, OUTPUT_MATRIX, ID_OFFSETS} - shapes.keys():
                tensors.pop(name, None)
        if unused := tensors.keys() - shapes.keys():
            raise CheckpointError(f"{folder} has {min(unused):.100}, which DFlash does not use")
        for name, shape in shapes.items():
            if name not in tensors:
                raise CheckpointError(f"{folder} lacks the tensor {name}")
            found = tensors[name]
            if name == ID_OFFSETS:
                _check_offsets(found, config, folder)
            elif found.shape != shape or found.dtype not in FLOAT_TENSORS:
                raise CheckpointError(
                    f"{folder}: {name} must be floats of shape {shape}, "
                    f"not {found.dtype} of shape {found.shape}"
                )
        return tensors


def _check_offsets(offsets: Tensor, config: DFlashConfig, folder: Path) -> None:
    size = config.draft_vocab_size
    if offsets.shape == (size,) and offsets.dtype in ("I32", "I64"):
        tokens = np.unique(np.arange(size) + offsets.whole())
        if len(tokens) == size and tokens[0] >= 0 and tokens[-1] < config.vocab_size:
            return
    raise CheckpointError(
        f"{folder}: {ID_OFFSETS} must be integers that map {size} rows to different tokens"
    )


def param_shapes(config: DFlashConfig, dtype: str) -> dict[str, jax.ShapeDtypeStruct]:
    """Matrices are held in bfloat16, unless both the drafter and the engine are in float32."""
    matrix = jnp.float32 if config.is_float32 and dtype == "float32" else jnp.bfloat16
    return {
        name: jax.ShapeDtypeStruct(shape, matrix if len(shape) == 2 else jnp.float32)
        for name, shape in config.tensor_shapes.items()
    }


def initial_params(config: DFlashConfig, seed: int) -> Iterator[tuple[str, np.ndarray]]:
    """Float32 weights to train from. DFlash 2's additions start out by changing nothing."""
    rng = np.random.default_rng(seed)
    for name, shape in config.tensor_shapes.items():
        if name.endswith("base_kernel"):
            values = np.zeros(shape, np.float32)
            values[:, 0] = 1
        elif len(shape) == 1 and name != ID_OFFSETS:
            values = np.ones(shape, np.float32)
        elif name in (SUCCESSORS, ID_OFFSETS) or "kernel_projection" in name:
            values = np.zeros(shape, np.float32)
        else:
            bound = 1 if name == PREDECESSORS else shape[-1] ** -0.5
            values = (2 * rng.random(shape, np.float32) - 1) * np.float32(bound)
        yield name, values


def save_dflash(target: Path, published: Mapping[str, Any], params: Mapping[str, Any]) -> None:
    """Write a new folder in the published layout, in bfloat16."""
    with new_folder(target) as folder:
        settings = {**published, "dtype": "bfloat16"}
        settings.pop("torch_dtype", None)
        (folder / "config.json").write_text(json.dumps(settings, indent=2) + "\n")
        arrays = {name: np.asarray(x).astype(jnp.bfloat16) for name, x in params.items()}
        write_safetensors(arrays, folder / SINGLE_FILE, {"format": "pt"})


def _read_config(folder: Path, target: ModelConfig | None = None) -> DFlashConfig:
    published = read_json(folder / "config.json")
    try:
        if (folder / _MASK_EMBEDDING).exists():
            raise InputError(f"a mask embedding of its own ({_MASK_EMBEDDING}) is not supported")
        config = parse_dflash_config(published)
        if target:
            config.require_fits(target)
    except InputError as error:
        raise CheckpointError(f"the drafter {folder}: {error}") from None
    return config
