"""The tensors of a folder's safetensors files, read a bounded slice at a time."""

import math
from collections.abc import Iterator
from contextlib import ExitStack
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import jax.numpy as jnp
import numpy as np
from safetensors import SafetensorError, safe_open

from mtp_jax.checkpoint.folder import read_json
from mtp_jax.errors import CheckpointError

DTYPES = {"BF16": jnp.bfloat16, "F16": np.float16, "F32": np.float32}
_SLICE = 4 << 20  # Elements.


@dataclass(frozen=True)
class Tensor:
    file: Path
    shape: tuple[int, ...]
    dtype: str


class Shards(ExitStack):
    """Opens every shard and reads its header; closes them at the end of a `with` block."""

    def __init__(self, folder: Path) -> None:
        super().__init__()
        self.tensors: dict[str, Tensor] = {}
        self._open: dict[Path, Any] = {}
        for file in _shard_files(folder):
            shard = self._open[file] = self.enter_context(_open_shard(file))
            for name in shard.offset_keys():
                if name in self.tensors:
                    other = self.tensors[name].file.name
                    raise CheckpointError(f"tensor {name} is in both {other} and {file}")
                header = shard.get_slice(name)
                self.tensors[name] = Tensor(file, tuple(header.get_shape()), header.get_dtype())

    def slices(self, name: str) -> Iterator[tuple[int, np.ndarray]]:
        """Runs of the tensor's leading axis, each with the index of its first row."""
        tensor = self.tensors[name]
        if math.prod(tensor.shape) <= _SLICE:
            yield 0, self._open[tensor.file].get_tensor(name)
            return
        step = max(_SLICE // math.prod(tensor.shape[1:]), 1)
        for start in range(0, tensor.shape[0], step):
            # Only a mapped file can be read in part, and its pages stay resident until it closes.
            with safe_open(tensor.file, "numpy") as mapped:
                rows = mapped.get_slice(name)[start : min(start + step, tensor.shape[0])]
            yield start, rows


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


def _open_shard(file: Path) -> Any:
    if not file.is_file():
        raise CheckpointError(f"shard {file} is missing")
    try:
        return safe_open(file, "numpy", backend="pread")
    except (SafetensorError, OSError) as error:
        raise CheckpointError(
            f"shard {file} is cut off, damaged or a Git LFS pointer; fetch it again ({error})"
        ) from error
