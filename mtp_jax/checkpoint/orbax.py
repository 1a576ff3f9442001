"""Tensors stored with Orbax, under their published names. Users keep folders in this format.

`orbax.json` lists the tensors. They are divided into parts, `orbax/N`, each an Orbax checkpoint of
one layer, so that neither writing nor reading holds more than a layer in host memory.
"""

import re
from collections import defaultdict
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from functools import lru_cache
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np

from mtp_jax.checkpoint.orbax_errors import fail_cleanly, writing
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
        if not self.nbytes:  # Orbax does not store empty arrays.
            return np.zeros(self.shape, DTYPES[self.dtype])
        array = self.restore(self.part).get(self.name)
        if array is None or (array.shape, array.dtype) != (self.shape, DTYPES[self.dtype]):
            raise CheckpointError(f"{self.part} does not hold {self.name} as {MANIFEST} lists it")
        return np.asarray(array)


def read_manifest(folder: Path) -> "Manifest | None":
    """The folder's manifest, or None if it is not an Orbax folder."""
    file = folder / MANIFEST
    if not file.exists():
        return None
    from mtp_jax.checkpoint.manifest import parse_manifest  # Only Orbax folders need pydantic.

    return parse_manifest(file)


def orbax_tensors(folder: Path, manifest: "Manifest") -> dict[str, Tensor]:
    parts = {x.part: folder.resolve() / PARTS / str(x.part) for x in manifest.tensors.values()}
    for part in parts.values():
        if not part.is_dir():
            raise CheckpointError(f"{part} is missing")
    restore = lru_cache(1)(_restore)  # Tensors are read layer by layer, so one part is enough.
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
    import orbax.checkpoint as ocp  # Importing it takes a second.

    from mtp_jax.checkpoint.manifest import Entry, Manifest, write_manifest

    layers = defaultdict(list)
    entries = {}
    for name in sorted(tensors):
        # Each numbered layer is a part, and so is each of the two large tables.
        layer = re.match(r".*?\.\d+\.|.*(embed_tokens|lm_head)", name)
        key = layer[0] if layer and tensors[name].nbytes else ""
        layers[key].append(name)
    total = sum(tensor.nbytes for tensor in tensors.values())
    with ocp.PyTreeCheckpointer() as writer, progress_bar("Writing", total) as advance:
        for part, names in enumerate(layers.values()):
            arrays = {name: tensors[name].whole() for name in names if tensors[name].nbytes}
            size = sum(array.nbytes for array in arrays.values())
            with writing(folder, size):
                writer.save(folder.resolve() / PARTS / str(part), arrays)
            for name in names:
                entries[name] = Entry(tensors[name].dtype, tensors[name].shape, part, shards[name])
            advance(size)
    write_manifest(folder / MANIFEST, Manifest(1, entries, shard_metadata, index))


def _restore(part: Path) -> Mapping[str, np.ndarray]:
    import orbax.checkpoint as ocp

    fail_cleanly()
    with ocp.PyTreeCheckpointer() as reader:
        try:
            return reader.restore(part)
        except MemoryError:
            raise
        # For damaged files Orbax and TensorStore raise many classes, including `Exception` itself.
        # None of our own code runs inside this call.
        except Exception as error:
            raise CheckpointError(f"{part} is damaged: {first_line(error):.300}") from error
