"""The tensors of a folder's safetensors files, read a bounded slice at a time.

The safetensors library checks each file. It cannot give NumPy every dtype, so the bytes are read
here, from the offsets in the header. In this module a shard is one of those files.
"""

import json
import math
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import IO

import numpy as np
from safetensors import SafetensorError, safe_open

from mtp_jax.checkpoint.folder import read_json
from mtp_jax.checkpoint.tensors import DTYPES, Tensor
from mtp_jax.errors import CheckpointError

INDEX = "model.safetensors.index.json"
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
    tensors: dict[str, ShardTensor] = {}
    for file in shard_files(folder):
        for name, tensor in _header(file):
            if name in tensors:
                raise CheckpointError(
                    f"tensor {name} is in both {tensors[name].file.name} and {file}"
                )
            tensors[name] = tensor
    return tensors


def shard_files(folder: Path) -> list[Path]:
    """The files that the index names or, if there is no index, every safetensors file."""
    index = folder / INDEX
    if not index.exists():
        if files := sorted(folder.glob("[!.]*.safetensors")):
            return files
        raise CheckpointError(f"{folder} holds no .safetensors file")
    names = read_json(index).get("weight_map")
    if not isinstance(names, dict) or not names:
        raise CheckpointError(f"{index} has no weight_map")
    for name in names.values():
        if not isinstance(name, str) or Path(name).name != name:
            raise CheckpointError(f"{index} names {name!r:.80}, which is not a file in its folder")
    return [folder / name for name in sorted(set(names.values()))]


def shard_metadata(file: Path) -> dict[str, str] | None:
    with safe_open(file, "numpy", backend="pread") as checked:
        return checked.metadata()


def _header(file: Path) -> Iterator[tuple[str, ShardTensor]]:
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
