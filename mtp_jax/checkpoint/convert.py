"""Copying a checkpoint as safetensors or as Orbax, keeping every bit and every other file."""

import json
import os
import shutil
from collections import defaultdict
from contextlib import suppress
from pathlib import Path

import numpy as np
from safetensors import SafetensorError
from safetensors.numpy import save_file

from mtp_jax.checkpoint.contents import Contents
from mtp_jax.checkpoint.folder import INDEX
from mtp_jax.checkpoint.orbax import write_orbax
from mtp_jax.checkpoint.shards import ShardTensor
from mtp_jax.errors import InputError
from mtp_jax.utils.atomic import check_new, new_folder
from mtp_jax.utils.progress import progress_bar

FILE_FORMATS = ("orbax", "safetensors")


def check_target(source: Path, target: Path) -> None:
    """Require a target folder that is new or empty, and outside the source."""
    check_new(target)
    if target.resolve().is_relative_to(source.resolve()):
        raise InputError(f"{target} lies inside the model's folder; name a place beside it")


def convert(contents: Contents, target: Path, file_format: str) -> None:
    with new_folder(target) as folder:
        copy_other_files(contents, folder)
        if file_format == "safetensors":
            write_shards(contents, folder)
        else:
            write_orbax(
                folder, contents.tensors, contents.shards, contents.shard_metadata, contents.index
            )


def copy_other_files(contents: Contents, folder: Path) -> None:
    for file in contents.other_files:
        copy = folder / file.relative_to(contents.folder)
        copy.parent.mkdir(parents=True, exist_ok=True)
        shutil.copyfile(file, copy)
    for name, settings in contents.settings.items():
        (folder / name).write_text(json.dumps(settings, indent=2) + "\n")


def write_shards(contents: Contents, folder: Path) -> None:
    """Write the safetensors files. Unchanged ones are copied, and the rest built one at a time."""
    shards = defaultdict(list)
    for name in contents.tensors:
        shards[contents.shards[name]].append(name)
    with progress_bar("Writing", len(shards)) as advance:
        for shard, names in shards.items():
            if all(isinstance(contents.tensors[name], ShardTensor) for name in names):
                shutil.copyfile(contents.folder / shard, folder / shard)
            else:
                arrays = {name: contents.tensors[name].whole() for name in names}
                write_safetensors(arrays, folder / shard, contents.shard_metadata.get(shard))
            advance(1)
    if contents.index is not None:
        (folder / INDEX).write_bytes(contents.index.encode())


def write_safetensors(
    arrays: dict[str, np.ndarray], file: Path, metadata: dict[str, str] | None
) -> None:
    try:
        save_file(arrays, file, metadata)
    except SafetensorError as error:
        raise OSError(f"cannot write {file.name}: {error}") from None
    # The library lets only the owner read the file, so a server run as another user could not.
    umask = os.umask(0o077)  # It can be read only by setting it.
    os.umask(umask)
    with suppress(OSError):  # Some network mounts have one mode for all files, and refuse this.
        file.chmod(0o666 & ~umask)
