"""Putting weights on the device, one at a time."""

import math
import warnings
from collections.abc import Iterator, Mapping
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import DTypeLike

from mtp_jax.checkpoint.layout import Piece, Shape, match
from mtp_jax.checkpoint.shards import DTYPES, Shards
from mtp_jax.config import ModelConfig
from mtp_jax.errors import CheckpointError
from mtp_jax.model.network import Weights, weight_shapes
from mtp_jax.ops.storage import stored_dtype
from mtp_jax.progress import progress_bar


def load_weights(
    folder: Path, config: ModelConfig, dtype: str, drafts: int | None = None
) -> tuple[ModelConfig, Weights]:
    """The weights in `folder`, with the config completed by what the tensors show.

    With `drafts` above 0 there must be an MTP head. With 0, a damaged one is left out.
    """
    with Shards(folder) as shards:
        config, pieces = _check(folder, config, shards, drafts)
        weights = {}
        for path, shape in _with_progress(weight_shapes(config)):
            published = {shards.tensors[piece.tensor].dtype for piece in pieces[path]}
            narrow = dtype == "bfloat16" or published == {"BF16"}
            host = _aligned(shape, _held_as(shape, narrow))
            for piece in pieces[path]:
                _fill(host[piece.index], piece, shards)
            weights[path] = _to_device(path, host)
    return config, weights


def random_weights(config: ModelConfig, dtype: str) -> Weights:
    """Weights of the right shapes and a sane scale, for timing a model that is not at hand."""
    rng, weights = np.random.default_rng(0), {}
    for path, shape in _with_progress(weight_shapes(config)):
        host = _aligned(shape, _held_as(shape, dtype == "bfloat16"))
        # A run of prime length, repeated: drawing every value would take minutes.
        run = rng.normal(0, shape[-1] ** -0.5, min(host.size, 1_000_003)).astype(host.dtype)
        for start in range(0, host.size, len(run)):
            host.ravel()[start : start + len(run)] = run[: host.size - start]
        weights[path] = _to_device(path, host)
    return weights


def _check(
    folder: Path, config: ModelConfig, shards: Shards, drafts: int | None
) -> tuple[ModelConfig, dict[str, list[Piece]]]:
    found = {name: tensor.shape for name, tensor in shards.tensors.items()}
    try:
        try:
            config, pieces = match(config, found)
        except CheckpointError as error:
            if drafts != 0:
                raise
            config, pieces = match(config, found, with_head=False)
            warnings.warn(f"{folder}: the MTP head is left out: {error}", stacklevel=2)
    except CheckpointError as error:
        raise CheckpointError(f"{folder}: {error}") from None
    if drafts and not config.has_head:
        raise CheckpointError(
            f"{folder} has no MTP head (no mtp.fc.weight or other mtp.* tensor), so it cannot "
            "draft; it generates plainly with num_speculative_tokens=0"
        )
    for name in (piece.tensor for parts in pieces.values() for piece in parts):
        if (kind := shards.tensors[name].dtype) not in DTYPES:
            raise CheckpointError(f"{folder}: tensor {name} is {kind}, not {' or '.join(DTYPES)}")
    return config, pieces


def _fill(target: np.ndarray, piece: Piece, shards: Shards) -> None:
    for start, rows in shards.slices(piece.tensor):
        if piece.rows is None:
            target[start : start + len(rows)] = rows
        else:
            here = (start <= piece.rows) & (piece.rows < start + len(rows))
            target[here] = rows[piece.rows[here] - start]


def _held_as(shape: Shape, narrow: bool) -> DTypeLike:
    """Vectors are few and stay exact in float32."""
    return jnp.bfloat16 if narrow and len(shape) > 1 else np.float32


def _aligned(shape: Shape, dtype: DTypeLike) -> np.ndarray:
    """An empty array on a 64-byte boundary, which the CPU backend adopts without a copy."""
    size = math.prod(shape) * np.dtype(dtype).itemsize
    raw = np.empty(size + 64, np.uint8)
    return raw[-raw.ctypes.data % 64 :][:size].view(dtype).reshape(shape)


def _to_device(path: str, host: np.ndarray) -> jax.Array:
    stored = host.view(stored_dtype(host.dtype)) if ".experts." in path else host
    return jax.device_put(stored, may_alias=True).block_until_ready()


def _with_progress(shapes: Mapping[str, Shape]) -> Iterator[tuple[str, Shape]]:
    with progress_bar("Loading weights", sum(map(math.prod, shapes.values()))) as advance:
        for path, shape in shapes.items():
            yield path, shape
            advance(math.prod(shape))
