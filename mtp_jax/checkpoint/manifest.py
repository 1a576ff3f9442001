"""`orbax.json`, which gives an Orbax folder's format version and lists its tensors.

Users keep these files, so the field names below must not change.
"""

from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Annotated, Literal

from pydantic import AfterValidator, NonNegativeInt, TypeAdapter, ValidationError

from mtp_jax.checkpoint.folder import read_json
from mtp_jax.checkpoint.tensors import DTYPES
from mtp_jax.errors import CheckpointError, InputError, require_choice

VERSION = 1


def _shard_name(name: str) -> str:
    if Path(name).name != name or name in ("", ".."):
        raise InputError("it is not the name of a file")
    return name


@dataclass(frozen=True)
class Entry:
    dtype: Annotated[str, AfterValidator(partial(require_choice, "dtype", choices=DTYPES))]
    shape: tuple[NonNegativeInt, ...]
    part: NonNegativeInt  # The Orbax checkpoint that holds it.
    shard: Annotated[str, AfterValidator(_shard_name)]  # The safetensors file that it came from.


@dataclass(frozen=True)
class Manifest:
    version: Literal[1]
    tensors: dict[str, Entry]
    shard_metadata: dict[str, dict[str, str] | None]
    index: str | None  # The text of the shards' index.


def parse_manifest(file: Path) -> Manifest:
    contents = read_json(file)
    version = contents.get("version")
    if isinstance(version, int) and version > VERSION:
        raise CheckpointError(f"{file} has format version {version}, from a later mtp-jax")
    try:
        return TypeAdapter(Manifest).validate_python(contents)
    except ValidationError as error:
        fault = error.errors()[0]
        place = ".".join(map(str, fault["loc"]))
        raise CheckpointError(f"{file} is damaged: {place}: {fault['msg']}") from None


def write_manifest(file: Path, manifest: Manifest) -> None:
    file.write_bytes(TypeAdapter(Manifest).dump_json(manifest) + b"\n")
