"""Checking a checkpoint's tensors against its config, and loading them."""

import warnings
from collections.abc import Collection, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
from jax.sharding import Mesh

from mtp_jax.checkpoint.contents import list_tensors
from mtp_jax.checkpoint.formats import FP8, Formats, plain_format
from mtp_jax.checkpoint.layout import SCALES, Piece, check_tensors, layout, match
from mtp_jax.checkpoint.place import place_weights
from mtp_jax.checkpoint.tensors import FP8_TENSOR, PLAIN_TENSORS, Tensor
from mtp_jax.config import FP8_BLOCK, ModelConfig
from mtp_jax.errors import CheckpointError
from mtp_jax.model.network import Weights, weight_shapes


@dataclass(frozen=True)
class Checkpoint:
    """A folder whose tensors have been checked against its config, which they complete."""

    tensors: dict[str, Tensor]
    config: ModelConfig
    formats: Formats
    pieces: dict[str, list[Piece]]

    @staticmethod
    def check(
        folder: Path, config: ModelConfig, dtype: str, needs_head: bool | None = None
    ) -> "Checkpoint":
        """With `needs_head` there must be an MTP head. If False, a damaged one is left out."""
        tensors = list_tensors(folder)
        try:
            try:
                checked = _checked(tensors, config, dtype, with_head=True)
            except CheckpointError as error:
                if needs_head is not False:
                    raise
                checked = _checked(tensors, config, dtype, with_head=False)
                warnings.warn(f"{folder}: the MTP head is left out: {error}", stacklevel=2)
        except CheckpointError as error:
            raise CheckpointError(f"{folder}: {error}") from None
        if needs_head and not checked.config.has_head:
            raise CheckpointError(
                f"{folder} has no MTP head (no mtp.fc.weight or other mtp.* tensor), so it cannot "
                "draft; it generates plainly with num_speculative_tokens=0"
            )
        return checked

    @staticmethod
    def of_some(
        tensors: dict[str, Tensor], config: ModelConfig, dtype: str, paths: Collection[str]
    ) -> "Checkpoint":
        """The tensors must be exactly those of the weights at `paths`."""
        pieces = {path: x for path, x in layout(config, tensors).items() if path in paths}
        check_tensors(pieces, *_shapes_and_fp8(tensors))
        return Checkpoint(tensors, config, _formats(tensors, config, dtype, pieces), pieces)

    def load(self, mesh: Mesh | None = None) -> Weights:
        return dict(self.weights(mesh))

    def weights(self, mesh: Mesh | None) -> Iterator[tuple[str, Any]]:
        def fill(path: str, values: np.ndarray, scales: np.ndarray | None) -> None:
            for piece in self.pieces[path]:
                _fill(values[piece.index], piece, self.tensors[piece.tensor])
                if scales is not None:
                    scales[piece.index] = _row_scales(piece, self.tensors[piece.tensor + SCALES])

        return place_weights(self.config, self.formats, mesh, fill, self.pieces)


def _checked(
    tensors: dict[str, Tensor], config: ModelConfig, dtype: str, *, with_head: bool
) -> Checkpoint:
    config, pieces = match(config, *_shapes_and_fp8(tensors), with_head=with_head)
    return Checkpoint(tensors, config, _formats(tensors, config, dtype, pieces), pieces)


def _shapes_and_fp8(tensors: dict[str, Tensor]) -> tuple[dict[str, tuple[int, ...]], set[str]]:
    quantised = {name for name, tensor in tensors.items() if tensor.dtype == FP8_TENSOR}
    return {name: tensor.shape for name, tensor in tensors.items()}, quantised


def _formats(
    tensors: dict[str, Tensor], config: ModelConfig, dtype: str, pieces: dict[str, list[Piece]]
) -> Formats:
    formats = {}
    shapes = weight_shapes(config)
    _, quantised = _shapes_and_fp8(tensors)
    for path, parts in pieces.items():
        shape = shapes[path]
        names = [piece.tensor for piece in parts]
        scaled = [name for name in names if name in quantised]
        plain = [name for name in names if name not in quantised]
        if scaled and (len(shape) == 1 or path.endswith(("embed_tokens.weight", "conv1d.weight"))):
            raise CheckpointError(f"tensor {scaled[0]} is FP8, which only a matmul's weight may be")
        if scaled and plain:
            raise CheckpointError(f"tensor {scaled[0]} is FP8, but {plain[0]} beside it is not")
        for name in plain + [name + SCALES for name in scaled]:
            if (kind := tensors[name].dtype) not in PLAIN_TENSORS:
                raise CheckpointError(f"tensor {name} is {kind}, not {' or '.join(PLAIN_TENSORS)}")
        narrow = all(tensors[name].dtype == "BF16" for name in names)
        formats[path] = FP8 if scaled else plain_format(shape, "bfloat16" if narrow else dtype)
    return formats


def _fill(target: np.ndarray, piece: Piece, tensor: Tensor) -> None:
    for start, rows in tensor.slices():
        if piece.rows is None:
            target[start : start + len(rows)] = rows
        else:
            here = (start <= piece.rows) & (piece.rows < start + len(rows))
            target[here] = rows[piece.rows[here] - start]


def _row_scales(piece: Piece, scales: Tensor) -> np.ndarray:
    """Blocks follow the rows as they were published, before any regrouping."""
    published = scales.whole()
    rows = np.arange(piece.tensor_shape[-2]) if piece.rows is None else piece.rows
    return published[..., rows // FP8_BLOCK, :]
