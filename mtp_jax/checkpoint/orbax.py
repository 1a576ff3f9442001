"""Tensors kept with Orbax, under their published names. Users store this format.

`orbax.json` has its version and lists the tensors. They lie in `orbax/N`, an Orbax checkpoint for
each layer, so that neither writing nor reading holds more than a layer in host memory.
"""

import re
from collections import defaultdict
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from functools import lru_cache
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np

from mtp_jax.checkpoint.tensors import DTYPES, Tensor
from mtp_jax.errors import CheckpointError, first_line
from mtp_jax.utils.progress import progress_bar

if TYPE_CHECKING:
    from mtp_jax.checkpoint.manifest import Manifest

MANIFEST = "orbax.json"
PARTS = "orbax"


@dataclass(frozen=True)
class OrbaxTensor(Tensor):
    name: str
    part: Path
    restore: Callable[[Path], Mapping[str, np.ndarray]]

    def whole(self) -> np.ndarray:
        if not self.nbytes:  # Orbax does not keep these.
            return np.zeros(self.shape, DTYPES[self.dtype])
        array = self.restore(self.part).get(self.name)
        if array is None or (array.shape, array.dtype) != (self.shape, DTYPES[self.dtype]):
            raise CheckpointError(f"{self.part} does not hold {self.name} as {MANIFEST} lists it")
        return np.asarray(array)


def read_manifest(folder: Path) -> "Manifest | None":
    if not (file := folder / MANIFEST).exists():
        return None
    from mtp_jax.checkpoint.manifest import parse_manifest  # Only Orbax folders need pydantic.

    return parse_manifest(file)


def orbax_tensors(folder: Path, manifest: "Manifest") -> dict[str, Tensor]:
    parts = {x.part: folder.resolve() / PARTS / str(x.part) for x in manifest.tensors.values()}
    if missing := next((part for part in parts.values() if not part.is_dir()), None):
        raise CheckpointError(f"{missing} is missing")
    restore = lru_cache(1)(_restore)
    return {
        name: OrbaxTensor(x.shape, x.dtype, name, parts[x.part], restore)
        for name, x in manifest.tensors.items()
    }


def write_orbax(
    folder: Path,
    tensors: Mapping[str, Tensor],
    shards: Mapping[str, str],
    shard_metadata: dict[str, dict[str, str] | None],
    index: str | None,
) -> None:
    import orbax.checkpoint as ocp  # It takes a second.

    from mtp_jax.checkpoint.manifest import Entry, Manifest, write_manifest

    layers = defaultdict(list)
    entries = {}
    for name in sorted(tensors):
        layer = re.match(r".*?\.\d+\.|.*(embed_tokens|lm_head)", name)
        layers[layer[0] if layer and tensors[name].nbytes else ""].append(name)
    total = sum(tensor.nbytes for tensor in tensors.values())
    with ocp.PyTreeCheckpointer() as writer, progress_bar("Writing", total) as advance:
        for part, names in enumerate(layers.values()):
            arrays = {name: tensors[name].whole() for name in names if tensors[name].nbytes}
            writer.save(folder.resolve() / PARTS / str(part), arrays)
            for name in names:
                entries[name] = Entry(tensors[name].dtype, tensors[name].shape, part, shards[name])
            advance(sum(array.nbytes for array in arrays.values()))
    write_manifest(folder / MANIFEST, Manifest(1, entries, shard_metadata, index))


def _restore(part: Path) -> Mapping[str, np.ndarray]:
    import orbax.checkpoint as ocp

    try:
        with ocp.PyTreeCheckpointer() as reader:
            return reader.restore(part)
    except Exception as error:  # Orbax and TensorStore raise many kinds, the bare one among them.
        raise CheckpointError(f"{part} is damaged: {first_line(error):.300}") from error
