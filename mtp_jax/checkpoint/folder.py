"""Finding a checkpoint's folder, and reading the small files in it.

A GGUF file takes the place of a folder, and its metadata that of the small files.
"""

import glob
import json
import os
import re
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path, PurePosixPath
from typing import Any

from mtp_jax.checkpoint.gguf.names import (
    choose_head,
    choose_model,
    has_gguf_name,
    is_gguf,
    parts_of,
)
from mtp_jax.config import ModelConfig, parse_config
from mtp_jax.errors import CheckpointError, InputError, first_line
from mtp_jax.quant.declarations import MODELOPT_SETTINGS, declared_formats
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
"""The usual files that are read, apart from the weights. A model's fingerprint covers them."""
TOOL_TEMPLATE = "additional_chat_templates/tool_use.jinja"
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

    A hub id may end in a quantisation, as in `owner/name:Q4_K_M`. That gives a GGUF file, which
    is always downloaded whole.
    """
    if revision is not None and (model is None or os.path.exists(os.path.expanduser(model))):
        raise InputError(f"revision={revision!r:.60} needs a hub id as the model, not a folder")
    if model is None:
        return demo_folder()
    if not isinstance(model, str | os.PathLike) or model == "":
        raise InputError(f"model must be a folder or a hub id, not {model!r:.60}")
    path = os.path.expanduser(model)
    if os.path.isdir(path):
        return _model_in(Path(path))
    if os.path.isfile(path) and Path(path).name == "config.json":
        return Path(path).parent
    if os.path.isfile(path) and _is_gguf_file(Path(path)):
        return parts_of(Path(path))[0]
    if os.path.exists(path):
        raise CheckpointError(f"{path} is a file, but not GGUF; name the folder with config.json")
    if has_gguf_name(Path(path)) and ":" not in path:
        raise CheckpointError(f"{path} does not exist")
    hub_id = re.fullmatch(r"(\w[\w.-]*/\w[\w.-]*)(?::([\w./-]+))?", path)
    if not isinstance(model, str) or not hub_id:
        raise CheckpointError(f"{path} is not a folder, nor a hub id such as Qwen/Qwen3.5-0.8B")
    repository, quantisation = hub_id.groups()
    download = partial(_download, repository, revision)
    small_files = [*SETTINGS, TOOL_TEMPLATE, MODELOPT_SETTINGS, *also, *[INDEX] * weights]
    folder = download([] if quantisation else small_files)
    if quantisation or not (folder / "config.json").exists():
        files = _files_on_the_hub(repository, revision, folder)
        if quantisation or any(map(has_gguf_name, files)):
            return _download_gguf(download, files, choose_model(files, quantisation, repository))
    (check or read_config)(folder)  # Refuse another architecture before fetching its weights.
    if whole:
        return download(["*"])
    if not weights:
        return folder
    shards = {glob.escape(name) for name in read_index(folder).values()}
    return download([*sorted(shards or ["*.safetensors"]), SINGLE_FILE, "orbax.json", "orbax/*"])


def _model_in(folder: Path) -> Path:
    """The folder itself, or its GGUF file if it has no other weights."""
    files = sorted(folder.iterdir())
    has_others = any(file.suffix == ".safetensors" or file.name == "orbax.json" for file in files)
    if has_others or not any(map(has_gguf_name, files)):
        return folder
    return choose_model(files, None, folder)


def _is_gguf_file(file: Path) -> bool:
    """Some programs store models under their digests, without a suffix."""
    with file.open("rb") as stream:
        return has_gguf_name(file) or stream.read(4) == b"GGUF"


def _files_on_the_hub(repository: str, revision: str | None, cached: Path) -> list[PurePosixPath]:
    """Without a network, these are the files that were downloaded before."""
    from huggingface_hub import list_repo_files

    try:
        return list(map(PurePosixPath, list_repo_files(repository, revision=revision)))
    except Exception as error:  # The hub's errors share no base class with its HTTP library's.
        if not cached.is_dir():
            raise _not_served(repository, error) from error
        return [PurePosixPath(file.relative_to(cached)) for file in cached.rglob("*")]


def _download_gguf(
    download: Callable[[Sequence[str]], Path], files: Sequence[PurePosixPath], model: PurePosixPath
) -> Path:
    first = download([glob.escape(str(part)) for part in parts_of(model)]) / model
    has_head = read_json(first / "config.json")["mtp_num_hidden_layers"]
    if head := choose_head(files, model, has_head=has_head):
        download([glob.escape(str(head))])
    return first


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
        raise _not_served(repository, error) from error
    return Path(folder)


def _not_served(repository: str, error: Exception) -> CheckpointError:
    cause = first_line(error)
    return CheckpointError(f"{repository} is not a folder, and the hub did not serve it: {cause}")


def has_file(file: Path) -> bool:
    """Whether a checkpoint has this small file."""
    if is_gguf(file.parent):
        from mtp_jax.checkpoint.gguf.settings import file_names

        return file.name in file_names(file.parent)
    return os.path.lexists(file)


def read_text(file: Path) -> str:
    """The text of a settings file, in whichever Unicode encoding an editor saved it."""
    if is_gguf(file.parent) and has_file(file):
        from mtp_jax.checkpoint.gguf.settings import file_text

        return file_text(file.parent, file.name)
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
    if optional and not has_file(file):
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
    published = _merged(read_json(file), overrides or {})
    if overrides and isinstance(published.get("text_config"), dict):
        published["text_config"] = _merged(published["text_config"], overrides)
    try:
        config = parse_config(published)
        if not config.quantization and has_file(folder / MODELOPT_SETTINGS):
            file = folder / MODELOPT_SETTINGS
            config = replace(config, quantization=read_json(file))
        declared_formats(config.quantization)  # Refuses a quantisation that is not supported.
    except InputError as error:
        raise CheckpointError(f"{folder if is_gguf(folder) else file}: {error}") from error
    return config


def _merged(base: Mapping[str, Any], changes: Mapping[str, Any]) -> dict[str, Any]:
    merged = dict(base)
    for key, value in changes.items():
        nested = isinstance(value, Mapping) and isinstance(base.get(key), Mapping)
        merged[key] = _merged(base[key], value) if nested else value
    return merged
