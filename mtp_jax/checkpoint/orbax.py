"""Tensors kept with Orbax, under their published names. Users store this format.

`orbax.json` has its version and lists the tensors. They lie in `orbax/N`, an Orbax checkpoint for
each layer, so that neither writing nor reading holds more than a layer in host memory.
"""

import re
from collections import defaultdict
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from functools import lru_cache, partial
from pathlib import Path
from typing import Annotated, Literal

import numpy as np
from pydantic import AfterValidator, NonNegativeInt, TypeAdapter, ValidationError

from mtp_jax.checkpoint.folder import read_json
from mtp_jax.checkpoint.tensors import DTYPES, Tensor
from mtp_jax.errors import CheckpointError, first_line, require_choice
from mtp_jax.progress import progress_bar

MANIFEST, PARTS = "orbax.json", "orbax"
VERSION = 1


def _shard_name(name: str) -> str:
    if Path(name).name != name or name in ("", ".."):
        raise ValueError("it is not the name of a file")
    return name


@dataclass(frozen=True)
class Entry:
    dtype: Annotated[str, AfterValidator(partial(require_choice, "dtype", choices=DTYPES))]
    shape: tuple[NonNegativeInt, ...]
    part: NonNegativeInt
    shard: Annotated[str, AfterValidator(_shard_name)]  # The safetensors file that it came from.


@dataclass(frozen=True)
class Manifest:
    version: Literal[1]
    tensors: dict[str, Entry]
    shard_metadata: dict[str, dict[str, str] | None]
    index: str | None  # The text of the shards' index.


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


def read_manifest(folder: Path) -> Manifest | None:
    if not (file := folder / MANIFEST).exists():
        return None
    contents = read_json(file)
    if isinstance(version := contents.get("version"), int) and version > VERSION:
        raise CheckpointError(f"{file} has format version {version}, from a later mtp-jax")
    try:
        return TypeAdapter(Manifest).validate_python(contents)
    except ValidationError as error:
        fault = error.errors()[0]
        place = ".".join(map(str, fault["loc"]))
        raise CheckpointError(f"{file} is damaged: {place}: {fault['msg']}") from None


def orbax_tensors(folder: Path, manifest: Manifest) -> dict[str, Tensor]:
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

    layers, entries = defaultdict(list), {}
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
    manifest = Manifest(1, entries, shard_metadata, index)
    (folder / MANIFEST).write_bytes(TypeAdapter(Manifest).dump_json(manifest) + b"\n")


def _restore(part: Path) -> Mapping[str, np.ndarray]:
    import orbax.checkpoint as ocp

    try:
        with ocp.PyTreeCheckpointer() as reader:
            return reader.restore(part)
    except Exception as error:  # Orbax and TensorStore raise many kinds, the bare one among them.
        raise CheckpointError(f"{part} is damaged: {first_line(error):.300}") from error
