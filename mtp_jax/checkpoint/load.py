"""Reading a checkpoint's tensors into weights."""

import math
import warnings
from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
from jax.sharding import Mesh

from mtp_jax.checkpoint.contents import list_tensors
from mtp_jax.checkpoint.formats import Formats, shard_shapes
from mtp_jax.checkpoint.layout import Piece, layout
from mtp_jax.checkpoint.on_device import place_from_devices
from mtp_jax.checkpoint.place import place_weight
from mtp_jax.checkpoint.tensors import Tensor
from mtp_jax.checkpoint.validate import check_tensors, formats_of, match
from mtp_jax.config import ModelConfig
from mtp_jax.errors import CheckpointError
from mtp_jax.model.network import weight_shapes
from mtp_jax.quant.base import RowArrays, Shape, Tensors, WeightFormat
from mtp_jax.quant.dense import DenseFormat
from mtp_jax.quant.storage import aligned_empty
from mtp_jax.utils.progress import progress_bar


@dataclass(frozen=True)
class Checkpoint:
    """Tensors that have been checked against a config, and are ready to be loaded."""

    tensors: Mapping[str, Tensor]
    config: ModelConfig
    formats: Formats
    pieces: dict[str, list[Piece]]

    @staticmethod
    def check(
        folder: Path, config: ModelConfig, dtype: str, needs_head: bool | None = None
    ) -> "Checkpoint":
        """Check the checkpoint in `folder`, without reading its weights.

        If `needs_head` is True, it must have an MTP head. If it is False, a damaged head is left
        out with a warning. If it is None, the head may be absent but not damaged.
        """
        tensors = list_tensors(folder)
        if not config.has_head:
            return _check_whole(folder, tensors, config, dtype, with_head=False)
        try:
            checked = _check_whole(folder, tensors, config, dtype, with_head=True)
        except CheckpointError as error:
            if needs_head is not False:
                raise
            checked = _check_whole(folder, tensors, config, dtype, with_head=False)
            warnings.warn(f"the MTP head is left out: {error}", stacklevel=2)
        if needs_head and not checked.config.has_head:
            raise CheckpointError(
                f"{folder} has no MTP head (no mtp.fc.weight or other mtp.* tensor), so it cannot "
                "draft; set num_speculative_tokens=0 to generate without speculation"
            )
        return checked

    @staticmethod
    def check_part(
        tensors: Mapping[str, Tensor], config: ModelConfig, dtype: str, paths: Collection[str]
    ) -> "Checkpoint":
        """Check that `tensors` are exactly those of the weights at `paths`."""
        pieces = {path: parts for path, parts in layout(config, tensors).items() if path in paths}
        check_tensors(pieces, tensors)
        return Checkpoint(tensors, config, formats_of(pieces, tensors, config, dtype), pieces)

    def weights(self, mesh: Mesh | None, native: bool = False) -> Iterator[tuple[str, Any]]:
        """Load the weights one at a time, so that host memory never holds the whole model."""
        shapes = weight_shapes(self.config)
        abstract = shard_shapes(self.config, self.formats, mesh.size if mesh else 1, native)
        total = sum(math.prod(shapes[path]) for path in self.pieces)
        with progress_bar("Loading weights", total) as advance:
            for path, parts in self.pieces.items():
                yield path, self._placed(path, shapes[path], parts, abstract[path], mesh)
                advance(math.prod(shapes[path]))

    def _placed(
        self, path: str, shape: Shape, pieces: list[Piece], like: Any, mesh: Mesh | None
    ) -> Any:
        weight_format = self.formats[path]
        if isinstance(weight_format, DenseFormat):
            given: Any = {one.tensor: self.tensors[one.tensor].on_device() for one in pieces}
            if all(array is not None for array in given.values()):
                return place_from_devices(path, shape, pieces, given, like.dtype, self.config, mesh)
        arrays = read_weight(weight_format, shape, pieces, self.tensors)
        return place_weight(path, shape, weight_format, arrays, like, self.config, mesh)


def _check_whole(
    folder: Path, tensors: Mapping[str, Tensor], config: ModelConfig, dtype: str, *, with_head: bool
) -> Checkpoint:
    try:
        config, pieces = match(config, tensors, with_head=with_head)
        return Checkpoint(tensors, config, formats_of(pieces, tensors, config, dtype), pieces)
    except CheckpointError as error:
        raise CheckpointError(f"{folder}: {error}") from None


def read_weight(
    weight_format: WeightFormat, shape: Shape, pieces: Sequence[Piece], tensors: Tensors
) -> RowArrays:
    """Assemble a weight of `shape` in host memory from its pieces."""
    arrays = {key: aligned_empty(like) for key, like in weight_format.row_arrays(shape).items()}
    for piece in pieces:
        for key, start, data in weight_format.read(piece.tensor, tensors):
            target = arrays[key][piece.index]
            end = start + len(data)
            if piece.is_gain:
                data = data.astype(np.float32) - 1
            if piece.rows is None:
                target[start:end] = data
            else:
                in_slice = (start <= piece.rows) & (piece.rows < end)
                target[in_slice] = data[piece.rows[in_slice] - start]
    return arrays
