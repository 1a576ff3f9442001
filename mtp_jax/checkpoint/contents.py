"""What a checkpoint's folder holds, whether its tensors are in safetensors, Orbax or GGUF."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from mtp_jax.checkpoint import orbax, shards
from mtp_jax.checkpoint.folder import INDEX, SINGLE_FILE, read_index, read_text
from mtp_jax.checkpoint.gguf.names import is_gguf, parts_of
from mtp_jax.checkpoint.tensors import DTYPES, Tensor
from mtp_jax.errors import CheckpointError

# Folders that tools leave in a checkpoint, and that are not copied with it.
_IGNORED_FOLDERS = {".git", ".cache", "__pycache__"}


def list_tensors(folder: Path) -> dict[str, Tensor]:
    """Every tensor by its published name. Only headers are read."""
    if is_gguf(folder):
        from mtp_jax.checkpoint.gguf.settings import gguf_tensors

        return dict(gguf_tensors(folder))
    if manifest := orbax.read_manifest(folder):
        if others := [name for name in (SINGLE_FILE, INDEX) if (folder / name).exists()]:
            raise CheckpointError(
                f"{folder} holds both {orbax.MANIFEST} and {others[0]}; remove the older weights"
            )
        return orbax.orbax_tensors(folder, manifest)
    return dict(shards.shard_tensors(folder))


def weight_files(folder: Path) -> list[Path]:
    if is_gguf(folder):
        from mtp_jax.checkpoint.gguf.reader import read_model

        model = read_model(folder)
        return [*model.files, *filter(None, [model.head_file])]
    if (folder / orbax.MANIFEST).exists():
        return [folder / orbax.MANIFEST, *_files_under(folder / orbax.PARTS)]
    return shards.shard_files(folder)


@dataclass(frozen=True)
class Contents:
    """Everything that is needed to write the checkpoint again, as safetensors or as Orbax."""

    folder: Path
    tensors: Mapping[str, Tensor]
    shards: Mapping[str, str]  # For each tensor, the name of its safetensors file.
    shard_metadata: dict[str, dict[str, str] | None]
    index: str | None  # The text of the index of safetensors files.
    other_files: list[Path]
    settings: Mapping[str, Any] = field(default_factory=dict)  # Further files, as JSON objects.
    gguf: Path | None = None  # The file that has the tensors, if they are in GGUF.

    @staticmethod
    def of(folder: Path) -> "Contents":
        tensors = list_tensors(folder)
        if is_gguf(folder):  # Only its files can be copied as they are.
            return Contents(folder.parent, tensors, {}, {}, None, parts_of(folder), gguf=folder)
        manifest = orbax.read_manifest(folder)
        for name, tensor in tensors.items():
            if tensor.dtype not in DTYPES:
                raise CheckpointError(f"tensor {name} is {tensor.dtype}, which cannot be copied")
        # The shards of an outdated index are left behind with it.
        indexed = (folder / name for name in (INDEX, *read_index(folder).values()))
        weights = {*weight_files(folder), *indexed}
        other_files = [file for file in _files_under(folder) if file not in weights]
        if manifest:
            shard_names = {name: entry.shard for name, entry in manifest.tensors.items()}
            metadata = manifest.shard_metadata
            index = manifest.index
        else:
            shard_names = {name: x.file.name for name, x in shards.shard_tensors(folder).items()}
            metadata = {x.name: shards.shard_metadata(x) for x in shards.shard_files(folder)}
            index = _index_text(folder / INDEX) if shards.weight_map(folder) else None
        return Contents(folder, tensors, shard_names, metadata, index, other_files)


def _index_text(file: Path) -> str:
    """The text of the index with its own line endings, so that a copy of it is the same file."""
    text = read_text(file)
    return text.replace("\n", "\r\n") if b"\r\n" in file.read_bytes() else text


def _files_under(folder: Path) -> list[Path]:
    files = (file for file in folder.rglob("*") if file.is_file())
    return sorted(x for x in files if _IGNORED_FOLDERS.isdisjoint(x.relative_to(folder).parts))
