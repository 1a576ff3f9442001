"""A checkpoint in float32 with the very values of a GGUF model, in the published layout."""

import json
import re
from collections import defaultdict
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from functools import lru_cache
from pathlib import Path

import numpy as np

from mtp_jax.checkpoint.contents import Contents
from mtp_jax.checkpoint.folder import SETTINGS, has_file, read_config, read_json
from mtp_jax.checkpoint.layout import layout
from mtp_jax.checkpoint.load import Checkpoint, read_weight
from mtp_jax.checkpoint.save import as_tensors
from mtp_jax.checkpoint.tensors import Tensor
from mtp_jax.model.network import weight_shapes


@dataclass(frozen=True)
class _Decoded(Tensor):
    name: str
    shard: str
    decode: Callable[[str], Mapping[str, np.ndarray]]

    def whole(self) -> np.ndarray:
        return self.decode(self.shard)[self.name]


def dequantised(model: Path) -> Contents:
    """Each layer is a shard, and is decoded only when it is written."""
    checkpoint = Checkpoint.check(model, read_config(model), "float32")
    shapes = weight_shapes(checkpoint.config)
    published = layout(checkpoint.config)
    paths = defaultdict(list)
    for path in shapes:
        part = re.sub(r"^(layers\.\d+|\w+).*", r"\1", path)
        paths[f"{part.replace('.', '-')}.safetensors"].append(path)

    @lru_cache(1)
    def decode(shard: str) -> Mapping[str, np.ndarray]:
        weights = {}
        for path in paths[shard]:
            own = checkpoint.formats[path]
            arrays = read_weight(own, shapes[path], checkpoint.pieces[path], checkpoint.tensors)
            weights[path] = own.decode(arrays)
        return as_tensors(published, weights)

    tensors = {
        piece.tensor: _Decoded(piece.tensor_shape, "F32", piece.tensor, shard, decode)
        for shard, own in paths.items()
        for path in own
        for piece in published[path]
    }
    shards = {name: tensor.shard for name, tensor in tensors.items()}
    size = sum(tensor.nbytes for tensor in tensors.values())
    index = json.dumps({"metadata": {"total_size": size}, "weight_map": shards}, indent=2) + "\n"
    settings = {name: read_json(model / name) for name in SETTINGS if has_file(model / name)}
    del settings["config.json"]["quantization_config"]
    settings["config.json"]["dtype"] = "float32"
    settings["generation_config.json"]["do_sample"] = True
    metadata: dict[str, dict[str, str] | None] = {shard: {"format": "pt"} for shard in paths}
    return Contents(model.parent, tensors, shards, metadata, index, [], settings=settings)
