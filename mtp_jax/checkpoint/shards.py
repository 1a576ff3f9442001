"""The tensors of a folder's safetensors files, read a bounded slice at a time.

The safetensors library checks each file. It cannot give NumPy an FP8 tensor, so the bytes are read
from where the header says they are.
"""

import json
import math
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

import jax.numpy as jnp
import numpy as np
from safetensors import SafetensorError, safe_open

from mtp_jax.checkpoint.folder import read_json
from mtp_jax.errors import CheckpointError

PLAIN_TENSORS = {"BF16": jnp.bfloat16, "F16": np.float16, "F32": np.float32}
FP8_TENSOR = "F8_E4M3"
_SLICE = 4 << 20  # Elements.


@dataclass(frozen=True)
class Tensor:
    file: Path
    offset: int
    shape: tuple[int, ...]
    dtype: str

    def slices(self) -> Iterator[tuple[int, np.ndarray]]:
        """Runs of the leading axis, each with the index of its first row."""
        dtype = np.dtype(
            jnp.float8_e4m3fn if self.dtype == FP8_TENSOR else PLAIN_TENSORS[self.dtype]
        )
        rows, *rest = self.shape
        step = max(_SLICE // math.prod(rest), 1)
        with self.file.open("rb") as stream:
            stream.seek(self.offset)
            for start in range(0, rows, step):
                size = min(step, rows - start) * math.prod(rest) * dtype.itemsize
                if len(data := stream.read(size)) < size:
                    raise CheckpointError(f"shard {self.file} was cut off while it was being read")
                yield start, np.frombuffer(data, dtype).reshape(-1, *rest)


def list_tensors(folder: Path) -> dict[str, Tensor]:
    tensors: dict[str, Tensor] = {}
    for file in _shard_files(folder):
        for name, tensor in _header(file):
            if name in tensors:
                raise CheckpointError(
                    f"tensor {name} is in both {tensors[name].file.name} and {file}"
                )
            tensors[name] = tensor
    return tensors


def _shard_files(folder: Path) -> list[Path]:
    index = folder / "model.safetensors.index.json"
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


def _header(file: Path) -> Iterator[tuple[str, Tensor]]:
    if not file.is_file():
        raise CheckpointError(f"shard {file} is missing")
    try:
        with safe_open(file, "numpy", backend="pread") as checked, file.open("rb") as stream:
            length = int.from_bytes(stream.read(8), "little")
            names, header = checked.offset_keys(), json.loads(stream.read(length))
    except (SafetensorError, OSError) as error:
        raise CheckpointError(
            f"shard {file} is cut off, damaged or a Git LFS pointer; fetch it again ({error})"
        ) from error
    for name in names:
        entry = header[name]
        offset = 8 + length + entry["data_offsets"][0]
        yield name, Tensor(file, offset, tuple(entry["shape"]), entry["dtype"])
