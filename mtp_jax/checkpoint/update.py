"""Checking new values for a running engine's weights, which must keep their shapes."""

import os
import warnings
from collections.abc import Iterable, Mapping
from dataclasses import fields, replace
from typing import Any

import numpy as np

from mtp_jax.checkpoint.contents import list_tensors
from mtp_jax.checkpoint.folder import find_folder, read_config
from mtp_jax.checkpoint.formats import Formats
from mtp_jax.checkpoint.kv_scales import stored_kv_scales
from mtp_jax.checkpoint.layout import is_loaded, layout
from mtp_jax.checkpoint.load import Checkpoint
from mtp_jax.checkpoint.tensors import LazyArrays, Tensor, array_tensor
from mtp_jax.config import ModelConfig
from mtp_jax.errors import CheckpointError, InputError
from mtp_jax.quant.dense import DenseFormat
from mtp_jax.quant.registry import is_stored

NewWeights = str | os.PathLike[str] | Mapping[str, Any] | Iterable[tuple[str, Any]]
_OUTPUT = "lm_head.weight"
# The tensors or the options decide these fields of a config, so a new config may differ in them.
_MAY_DIFFER = (
    *("has_head", "head_experts", "expects_head"),
    *("tied_embeddings", "quantization", "kv_scales", "records_routes"),
)


def checked_update(
    new: Any,
    config: ModelConfig,
    formats: Formats,
    dtype: str,
    overrides: Mapping[str, Any] | None,
) -> Checkpoint:
    """Check what the user gave as `NewWeights`. The result loads only the weights to replace.

    A folder must hold the whole model, with or without the MTP head. Arrays may cover any weights,
    provided that they cover each of those completely. The result has the formats of all the
    weights, which differ from `formats` only where a float32 engine gets another float type.
    """
    is_folder = isinstance(new, str | os.PathLike)
    if is_folder:
        config, given = _from_folder(new, config, overrides)
    else:
        given = _from_arrays(new)
    tensors = {name: x for name, x in given.items() if is_loaded(name)}
    has_head = any(name.startswith("mtp.") for name in tensors)
    _check_kv_scales(config, given, config.num_layers + has_head if is_folder else 0)
    if has_head and not config.has_head:
        warnings.warn("the engine has no MTP head, so the new one is left out", stacklevel=3)
        tensors = {name: x for name, x in tensors.items() if not name.startswith("mtp.")}
    if is_folder and config.has_head and not has_head:
        warnings.warn(f"{new} has no MTP head, so the old one goes on drafting", stacklevel=3)
    if config.tied_embeddings and _OUTPUT in tensors:
        _check_tied(tensors.pop(_OUTPUT), tensors)

    paths = set()
    for path, pieces in layout(config, tensors).items():
        required = is_folder and (has_head or not path.startswith("mtp."))
        if required or any(is_stored(piece.tensor, tensors) for piece in pieces):
            paths.add(path)
    update = Checkpoint.check_part(tensors, config, dtype, paths)
    for path, new_format in update.formats.items():
        are_dense = isinstance(new_format, DenseFormat) and isinstance(formats[path], DenseFormat)
        if new_format != formats[path] and not are_dense:
            raise CheckpointError(
                f"{update.pieces[path][0].tensor} would be held as {new_format.name}, but the "
                f"engine was compiled for {formats[path].name}; convert it, or make a new LLM"
            )
    return replace(update, formats={**formats, **update.formats})


def _check_kv_scales(config: ModelConfig, tensors: Mapping[str, Tensor], whole_layers: int) -> None:
    """The scales are constants of the compiled programs, and so cannot change.

    The first `whole_layers` are given whole, so a scale that they lack is 1, as in a new engine.
    """
    if not config.kv_scales:
        return
    given = stored_kv_scales(config, tensors)
    for layer, pair in enumerate(config.kv_scales[: config.num_layers + config.has_head]):
        for index, ours in enumerate(pair):
            theirs = given.get((layer, index), 1.0 if layer < whole_layers else ours)
            if theirs != ours:
                raise CheckpointError(
                    f"the new weights have other scales for the KV cache ({theirs:g} for {ours:g} "
                    f"in layer {layer}, where a missing one is 1); make a new LLM"
                )


def _from_folder(
    model: Any, config: ModelConfig, overrides: Mapping[str, Any] | None
) -> tuple[ModelConfig, dict[str, Tensor]]:
    """The engine's config with the folder's declaration of formats, and the folder's tensors."""
    folder = find_folder(model)
    new_config = read_config(folder, overrides)
    for field in fields(config):
        theirs = getattr(new_config, field.name)
        ours = getattr(config, field.name)
        if field.name not in _MAY_DIFFER and theirs != ours:
            raise CheckpointError(
                f"{folder} holds another model: its {field.name} is {theirs!s:.80}, "
                f"not {ours!s:.80}"
            )
    return replace(config, quantization=new_config.quantization), list_tensors(folder)


def _from_arrays(arrays: Any) -> dict[str, Tensor]:
    if isinstance(arrays, LazyArrays):
        return {name: arrays.tensor(name) for name in arrays}
    # Like `dict`, this accepts anything that has keys, or else an iterable of pairs.
    if hasattr(arrays, "keys"):
        pairs = [(name, arrays[name]) for name in arrays.keys()]  # noqa: SIM118
    else:
        pairs = list(arrays) if isinstance(arrays, Iterable) else []
    if not pairs or not all(map(_is_named, pairs)):
        raise InputError(f"give a folder, or arrays under their tensors' names, not {arrays!r:.60}")
    return {name: array_tensor(name, array) for name, array in pairs}


def _is_named(pair: Any) -> bool:
    return isinstance(pair, tuple | list) and len(pair) == 2 and isinstance(pair[0], str)


def _check_tied(output: Tensor, tensors: Mapping[str, Tensor]) -> None:
    """Trainers list a tied matrix under both of its names, and then the two must be equal."""
    for name, table in tensors.items():
        if (
            name.endswith("embed_tokens.weight")
            and (table.shape, table.dtype) == (output.shape, output.dtype)
            and np.array_equal(table.whole(), output.whole())
        ):
            return
    raise CheckpointError(
        f"the engine's output matrix is tied to its embedding, so {_OUTPUT} may be given only "
        "together with an equal embed_tokens.weight"
    )
