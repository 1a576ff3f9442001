"""Writing a checkpoint again, as safetensors or as Orbax, with every bit and every other file."""

import shutil
from collections import defaultdict
from pathlib import Path

from safetensors import SafetensorError
from safetensors.numpy import save_file

from mtp_jax.checkpoint.contents import Contents
from mtp_jax.checkpoint.orbax import write_orbax
from mtp_jax.checkpoint.shards import INDEX, ShardTensor
from mtp_jax.errors import InputError
from mtp_jax.utils.atomic import check_new, new_folder
from mtp_jax.utils.progress import progress_bar

FORMS = ("orbax", "safetensors")


def check_target(source: Path, target: Path) -> None:
    check_new(target)
    if target.resolve().is_relative_to(source.resolve()):
        raise InputError(f"{target} lies inside the model's folder; name a place beside it")


def convert(contents: Contents, target: Path, form: str) -> None:
    with new_folder(target) as folder:
        copy_other_files(contents, folder)
        if form == "safetensors":
            write_shards(contents, folder)
        else:
            about = contents.shards, contents.shard_metadata, contents.index
            write_orbax(folder, contents.tensors, *about)


def copy_other_files(contents: Contents, folder: Path) -> None:
    for file in contents.other_files:
        (copy := folder / file.relative_to(contents.folder)).parent.mkdir(
            parents=True, exist_ok=True
        )
        shutil.copyfile(file, copy)


def write_shards(contents: Contents, folder: Path) -> None:
    """An unchanged shard is copied; any other is held in memory, one at a time."""
    shards = defaultdict(list)
    for name in contents.tensors:
        shards[contents.shards[name]].append(name)
    with progress_bar("Writing", len(shards)) as advance:
        for shard, names in shards.items():
            if all(isinstance(contents.tensors[name], ShardTensor) for name in names):
                shutil.copyfile(contents.folder / shard, folder / shard)
            else:
                arrays = {name: contents.tensors[name].whole() for name in names}
                try:
                    save_file(arrays, folder / shard, contents.shard_metadata.get(shard))
                except SafetensorError as error:
                    raise OSError(f"cannot write {shard}: {error}") from None
            advance(1)
    if contents.index is not None:
        (folder / INDEX).write_bytes(contents.index.encode())
