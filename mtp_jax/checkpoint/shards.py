"""The tensors of a folder's safetensors files, read a bounded slice at a time.

The safetensors library checks each file. It cannot give NumPy every dtype, so the bytes are read
here, from the offsets in the header. In this module a shard is one of those files.
"""

import json
import math
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import IO

import numpy as np
from safetensors import SafetensorError, safe_open

from mtp_jax.checkpoint.folder import INDEX, SINGLE_FILE, read_index
from mtp_jax.checkpoint.tensors import DTYPES, Tensor
from mtp_jax.errors import CheckpointError

_SLICE = 4 << 20  # The most elements that are read at once.


@dataclass(frozen=True)
class ShardTensor(Tensor):
    file: Path
    offset: int

    def slices(self) -> Iterator[tuple[int, np.ndarray]]:
        rows, *rest = self.shape
        step = max(_SLICE // math.prod(rest), 1)
        with self.file.open("rb") as stream:
            stream.seek(self.offset)
            for start in range(0, rows, step):
                yield start, self._read(stream, (min(step, rows - start), *rest))

    def whole(self) -> np.ndarray:
        with self.file.open("rb") as stream:
            stream.seek(self.offset)
            return self._read(stream, self.shape)

    def _read(self, stream: IO[bytes], shape: tuple[int, ...]) -> np.ndarray:
        dtype = np.dtype(DTYPES[self.dtype])
        size = math.prod(shape) * dtype.itemsize
        data = stream.read(size)
        if len(data) < size:
            raise CheckpointError(f"shard {self.file} was cut off while it was being read")
        return np.frombuffer(data, dtype).reshape(shape)


def shard_tensors(folder: Path) -> dict[str, ShardTensor]:
    """If several shards hold a tensor, the index decides between them."""
    places = weight_map(folder)
    copies: dict[str, list[ShardTensor]] = defaultdict(list)
    for file in _files_for(folder, places):
        for name, tensor in listed_in(file):
            copies[name].append(tensor)
    tensors = {}
    for name, found in copies.items():
        listed = [tensor for tensor in found if tensor.file.name == places.get(name)]
        if name in places and not listed:
            raise CheckpointError(
                f"{folder / INDEX} puts tensor {name} in {places[name]}, which lacks it. The copy "
                f"in {found[0].file.name} may be an old one; fetch the files again, or mend the "
                "index"
            )
        first, *others = listed or found
        if others:
            raise CheckpointError(
                f"tensor {name} is in both {first.file.name} and {others[0].file}"
            )
        tensors[name] = first
    return tensors


def shard_files(folder: Path) -> list[Path]:
    """The files that the index names or, if there is no index, every safetensors file."""
    return _files_for(folder, weight_map(folder))


def _files_for(folder: Path, places: dict[str, str]) -> list[Path]:
    if names := set(places.values()):
        return [folder / name for name in sorted(names)]
    if (folder / INDEX).exists():
        return [folder / SINGLE_FILE]
    if files := sorted(folder.glob("[!.]*.safetensors")):
        return files
    raise CheckpointError(
        f"{folder} holds no .safetensors file; for GGUF on the hub, add a quantisation to the id, "
        "as in owner/name:Q4_K_M"
    )


def weight_map(folder: Path) -> dict[str, str]:
    """The file of each tensor, by the index. It is empty if a single file has replaced that."""
    names = read_index(folder)
    if not (folder / SINGLE_FILE).exists() or SINGLE_FILE in names.values():
        return names
    if names and all((folder / name).exists() for name in set(names.values())):
        raise CheckpointError(
            f"{folder} holds both {SINGLE_FILE} and all the shards of an index that does not name "
            "it; remove the older weights"
        )
    return {}


def shard_metadata(file: Path) -> dict[str, str] | None:
    with safe_open(file, "numpy", backend="pread") as checked:
        return checked.metadata()


def listed_in(file: Path) -> Iterator[tuple[str, ShardTensor]]:
    if not file.is_file():
        raise CheckpointError(f"shard {file} is missing")
    try:
        with safe_open(file, "numpy", backend="pread") as checked, file.open("rb") as stream:
            length = int.from_bytes(stream.read(8), "little")
            names = checked.offset_keys()
            header = json.loads(stream.read(length))
    except (SafetensorError, OSError) as error:
        raise CheckpointError(
            f"shard {file} is cut off, damaged or a Git LFS pointer; fetch it again ({error})"
        ) from error
    for name in names:
        entry = header[name]
        offset = 8 + length + entry["data_offsets"][0]
        yield name, ShardTensor(tuple(entry["shape"]), entry["dtype"], file, offset)
