"""Finding a checkpoint's folder, and reading the small files in it."""

import glob
import json
import os
import re
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from pathlib import Path
from typing import Any

from mtp_jax.config import ModelConfig, parse_config
from mtp_jax.errors import CheckpointError, InputError, first_line
from mtp_jax.quant.declarations import declared_formats
from mtp_jax.utils.text_files import read_text_file

_PACKAGE = Path(__file__).parents[1]
SETTINGS = (
    "config.json",
    "generation_config.json",
    "tokenizer.json",
    "tokenizer_config.json",
    "chat_template.jinja",
    "chat_template.json",
)
"""The files that are read, apart from the weights."""
INDEX = "model.safetensors.index.json"
SINGLE_FILE = "model.safetensors"
_MAX_BYTES = 256 << 20  # The largest published file of this kind, a shard index, has 15 MB.


def demo_folder(name: str = "demo") -> Path:
    """The demo checkpoint: inside the package once installed, beside it in a checkout."""
    installed = _PACKAGE / f"_{name}"
    return installed if installed.is_dir() else _PACKAGE.parent / "checkpoints" / name


def find_folder(
    model: str | os.PathLike[str] | None,
    *,
    revision: str | None = None,
    weights: bool = True,
    whole: bool = False,
    check: Callable[[Path], object] | None = None,
    also: Sequence[str] = (),
) -> Path:
    """The local folder for a path or a Hugging Face hub id. None stands for the demo.

    From the hub it downloads the settings, and the weights if `weights` is true. With `whole` it
    downloads every file, as is needed to copy the checkpoint. It asks for no file that it will not
    read, so a model that another program has cached loads without a network. `check` reads the
    settings in place of `read_config`, for a folder that holds a drafter. `also` names further
    files to download with the settings.
    """
    if revision is not None and (model is None or os.path.exists(os.path.expanduser(model))):
        raise InputError(f"revision={revision!r:.60} needs a hub id as the model, not a folder")
    if model is None:
        return demo_folder()
    if not isinstance(model, str | os.PathLike) or model == "":
        raise InputError(f"model must be a folder or a hub id, not {model!r:.60}")
    path = os.path.expanduser(model)
    if os.path.isdir(path):
        return Path(path)
    if os.path.isfile(path) and Path(path).name == "config.json":
        return Path(path).parent
    if os.path.exists(path):
        refuse_gguf(Path(path))
        raise CheckpointError(f"{path} is a file; name the folder that holds config.json")
    if not isinstance(model, str) or not re.fullmatch(r"\w[\w.-]*/\w[\w.-]*", model):
        raise CheckpointError(f"{path} is not a folder, nor a hub id such as Qwen/Qwen3.5-0.8B")
    download = partial(_download, model, revision)
    folder = download([*SETTINGS, *also, *[INDEX] * weights])
    (check or read_config)(folder)  # Refuse another architecture before fetching its weights.
    if whole:
        return download(["*"])
    if not weights:
        return folder
    shards = {glob.escape(name) for name in read_index(folder).values()}
    return download([*sorted(shards or ["*.safetensors"]), SINGLE_FILE, "orbax.json", "orbax/*"])


def refuse_gguf(path: Path) -> None:
    """Refuse a GGUF file, or a folder that has one, for which there is nothing else to load."""
    if path.suffix == ".gguf" or any(path.glob("*.gguf")):
        raise CheckpointError(f"{path} is in GGUF, which is not supported; use safetensors")


def read_index(folder: Path) -> dict[str, str]:
    """The file that the index names for each tensor. It is empty if there is no index."""
    index = folder / INDEX
    if not index.exists():
        return {}
    names = read_json(index).get("weight_map")
    if not isinstance(names, dict) or not names:
        raise CheckpointError(f"{index} has no weight_map")
    for name in names.values():
        if not isinstance(name, str) or Path(name).name != name:
            raise CheckpointError(f"{index} names {name!r:.80}, which is not a file in its folder")
    return names


def _download(repository: str, revision: str | None, patterns: Sequence[str]) -> Path:
    from huggingface_hub import snapshot_download

    try:
        folder = snapshot_download(repository, revision=revision, allow_patterns=list(patterns))
    except (TypeError, AttributeError, NameError):
        raise  # A mistake in the call, which says nothing about the model.
    except Exception as error:  # The hub's errors share no base class with its HTTP library's.
        cause = first_line(error)
        raise CheckpointError(
            f"{repository} is not a folder, and the hub did not serve it: {cause}"
        ) from error
    return Path(folder)


def read_text(file: Path) -> str:
    """The text of a settings file, in whichever Unicode encoding an editor saved it."""
    if not file.is_file():
        raise CheckpointError(f"{file} is missing")
    try:
        text = read_text_file(file, _MAX_BYTES)
    except InputError as error:
        raise CheckpointError(str(error)) from error
    except OSError as error:
        raise CheckpointError(f"{file} cannot be read: {error}") from error
    if text.startswith("version https://git-lfs"):
        raise CheckpointError(f"{file} is a Git LFS pointer; run `git lfs pull`")
    return text


def read_json(file: Path, *, optional: bool = False) -> dict[str, Any]:
    """The object in a JSON file, or an empty one if the file is `optional` and absent."""
    if optional and not os.path.lexists(file):
        return {}
    text = read_text(file)
    try:
        contents = json.loads(text)
    except (ValueError, RecursionError) as error:
        raise CheckpointError(f"{file} is not valid JSON: {error}") from error
    if not isinstance(contents, dict):
        raise CheckpointError(f"{file} must hold a JSON object")
    return contents


def read_config(folder: Path, overrides: Mapping[str, Any] | None = None) -> ModelConfig:
    """The folder's config. `overrides` apply to the text model's settings, wherever those are."""
    file = folder / "config.json"
    if not file.exists():
        refuse_gguf(folder)
    published = _merged(read_json(file), overrides or {})
    if overrides and isinstance(published.get("text_config"), dict):
        published["text_config"] = _merged(published["text_config"], overrides)
    try:
        config = parse_config(published)
        declared_formats(config.quantization)  # Refuses a quantisation that is not supported.
    except InputError as error:
        raise CheckpointError(f"{file}: {error}") from error
    return config


def _merged(base: Mapping[str, Any], changes: Mapping[str, Any]) -> dict[str, Any]:
    merged = dict(base)
    for key, value in changes.items():
        nested = isinstance(value, Mapping) and isinstance(base.get(key), Mapping)
        merged[key] = _merged(base[key], value) if nested else value
    return merged
