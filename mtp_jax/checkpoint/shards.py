"""The tensors of a folder's safetensors files, read a bounded slice at a time.

The safetensors library checks each file. It cannot give NumPy an FP8 tensor, so the bytes are read
from where the header says they are.
"""

import json
import math
from abc import ABC, abstractmethod
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from safetensors import SafetensorError, safe_open

from mtp_jax.checkpoint.folder import read_json
from mtp_jax.errors import CheckpointError

PLAIN_TENSORS = {"BF16": jnp.bfloat16, "F16": np.float16, "F32": np.float32}
FP8_TENSOR = "F8_E4M3"
DTYPES: dict[str, Any] = PLAIN_TENSORS | {FP8_TENSOR: jnp.float8_e4m3fn}
_SLICE = 4 << 20  # Elements.


@dataclass(frozen=True)
class Tensor(ABC):
    """Under its published name, wherever it is kept. `dtype` is as safetensors spells it."""

    shape: tuple[int, ...]
    dtype: str

    @abstractmethod
    def slices(self) -> Iterator[tuple[int, np.ndarray]]:
        """Runs of the leading axis, each with the index of its first row."""

    def whole(self) -> np.ndarray:
        return np.concatenate([rows for _, rows in self.slices()])


@dataclass(frozen=True)
class ArrayTensor(Tensor):
    array: Any

    def slices(self) -> Iterator[tuple[int, np.ndarray]]:
        yield 0, np.asarray(self.array)


@dataclass(frozen=True)
class ShardTensor(Tensor):
    file: Path
    offset: int

    def slices(self) -> Iterator[tuple[int, np.ndarray]]:
        dtype, (rows, *rest) = np.dtype(DTYPES[self.dtype]), self.shape
        step = max(_SLICE // math.prod(rest), 1)
        with self.file.open("rb") as stream:
            stream.seek(self.offset)
            for start in range(0, rows, step):
                size = min(step, rows - start) * math.prod(rest) * dtype.itemsize
                if len(data := stream.read(size)) < size:
                    raise CheckpointError(f"shard {self.file} was cut off while it was being read")
                yield start, np.frombuffer(data, dtype).reshape(-1, *rest)


def array_tensor(name: str, array: Any) -> Tensor:
    if not isinstance(array, jax.Array | np.ndarray):
        raise ValueError(f"{name} must be a JAX or NumPy array, not {type(array).__name__}")
    if isinstance(array, jax.Array) and array.is_deleted():
        raise ValueError(f"{name} has been deleted, or donated to a program")
    kind = next((x for x, dtype in DTYPES.items() if array.dtype == dtype), str(array.dtype))
    return ArrayTensor(tuple(array.shape), kind, array)


def list_tensors(folder: Path) -> dict[str, Tensor]:
    tensors: dict[str, Any] = {}
    for file in weight_files(folder):
        for name, tensor in _header(file):
            if name in tensors:
                raise CheckpointError(
                    f"tensor {name} is in both {tensors[name].file.name} and {file}"
                )
            tensors[name] = tensor
    return tensors


def weight_files(folder: Path) -> list[Path]:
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
        yield name, ShardTensor(tuple(entry["shape"]), entry["dtype"], file, offset)
