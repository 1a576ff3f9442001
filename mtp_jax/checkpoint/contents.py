"""What a checkpoint's folder holds, whether its tensors are in safetensors or in Orbax."""

from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path

from mtp_jax.checkpoint import orbax, shards
from mtp_jax.checkpoint.folder import read_text
from mtp_jax.checkpoint.tensors import DTYPES, Tensor
from mtp_jax.errors import CheckpointError

_NOT_ITS_OWN = {".git", ".cache", "__pycache__"}


def list_tensors(folder: Path) -> dict[str, Tensor]:
    if manifest := orbax.read_manifest(folder):
        return orbax.orbax_tensors(folder, manifest)
    return dict(shards.shard_tensors(folder))


def weight_files(folder: Path) -> list[Path]:
    if (folder / orbax.MANIFEST).exists():
        return [folder / orbax.MANIFEST, *_files_under(folder / orbax.PARTS)]
    return shards.shard_files(folder)


@dataclass(frozen=True)
class Contents:
    """All that it takes to write the checkpoint again, in either form."""

    folder: Path
    tensors: Mapping[str, Tensor]
    shards: Mapping[str, str]  # For each tensor, the name of its safetensors file.
    shard_metadata: dict[str, dict[str, str] | None]
    index: str | None
    other_files: list[Path]

    @staticmethod
    def of(folder: Path) -> "Contents":
        tensors = list_tensors(folder)
        manifest = orbax.read_manifest(folder)
        for name, tensor in tensors.items():
            if tensor.dtype not in DTYPES:
                raise CheckpointError(f"tensor {name} is {tensor.dtype}, which cannot be copied")
        weights = {*weight_files(folder), folder / shards.INDEX}
        others = [file for file in _files_under(folder) if file not in weights]
        if manifest:
            homes = {name: entry.shard for name, entry in manifest.tensors.items()}
            metadata = manifest.shard_metadata
            index = manifest.index
        else:
            homes = {name: x.file.name for name, x in shards.shard_tensors(folder).items()}
            metadata = {x.name: shards.shard_metadata(x) for x in shards.shard_files(folder)}
            index = read_text(file) if (file := folder / shards.INDEX).exists() else None
        return Contents(folder, tensors, homes, metadata, index, others)


def _files_under(folder: Path) -> list[Path]:
    files = (file for file in folder.rglob("*") if file.is_file())
    return sorted(x for x in files if _NOT_ITS_OWN.isdisjoint(x.relative_to(folder).parts))
