"""Which GGUF files make up a model, going by llama.cpp's conventions for their names."""

import re
from collections.abc import Iterable
from pathlib import Path, PurePath
from typing import TypeVar

from mtp_jax.errors import CheckpointError

HEAD_PREFIX = "mtp-"
_PART = re.compile(r"-(\d{5})-of-(\d{5})(?=\.gguf$)", re.IGNORECASE)
_QUANTISATION = re.compile(r"[-._](UD-)?(I?Q|B?F|MXFP)(\d+)\w*$", re.IGNORECASE)
_NO_MODEL = re.compile(rf"^{HEAD_PREFIX}|^\.|mmproj|imatrix", re.IGNORECASE)
_NAMES_SHOWN = 40

_Path = TypeVar("_Path", bound=PurePath)


def is_gguf(model: Path) -> bool:
    """Whether a path that `find_folder` gave is a GGUF file."""
    return model.is_file()


def has_gguf_name(file: PurePath) -> bool:
    return file.suffix.lower() == ".gguf"


def parts_of(file: _Path) -> list[_Path]:
    """All the files of the split set that this one is in, or else just this one."""
    found = _PART.search(file.name)
    if not found or not 1 <= int(found[1]) <= int(found[2]):
        return [file]
    numbers = range(1, int(found[2]) + 1)
    return [file.with_name(_PART.sub(f"-{at:05}-of-{found[2]}", file.name)) for at in numbers]


def choose_model(files: Iterable[_Path], quantisation: str | None, where: object) -> _Path:
    """The first file of the one model among `files`, or of the one with this quantisation."""
    firsts = {parts_of(x)[0] for x in files if has_gguf_name(x) and not _NO_MODEL.search(x.name)}
    models = matches = sorted(firsts)
    if quantisation:
        # `Q4_K_M` means `UD-Q4_K_M` only if there is no plain one.
        for before in ("(?<!UD-)", ""):
            pattern = f"(^|[-._/]){before}{re.escape(quantisation)}(\\.gguf)?$"
            matches = [x for x in models if re.search(pattern, _PART.sub("", x.as_posix()), re.I)]
            if matches:
                break
    if len(matches) == 1:
        return matches[0]
    shown = ", ".join(model.name for model in (matches or models)[:_NAMES_SHOWN])
    wanted = f" in {quantisation}" if quantisation else ""
    if not matches:
        raise CheckpointError(
            f"{where} has no GGUF model{wanted}" + f", but has {shown}" * any(models)
        )
    raise CheckpointError(
        f"{where} has several GGUF models{wanted}; name one by its path, or put its quantisation "
        f"or its name after the hub id and a colon: {shown}"
    )


def own_head_file(model: _Path) -> _Path:
    """The name of an MTP head that was made for this very file, and replaces any within it."""
    return model.with_name(HEAD_PREFIX + _PART.sub("", model.name))


def choose_head(files: Iterable[_Path], model: _Path, *, has_head: bool) -> _Path | None:
    """The file with the model's MTP head, if that is not the model's own file.

    A model without a head takes that of another quantisation, with the nearest number of bits.
    """
    heads = {file for file in files if file.name.startswith(HEAD_PREFIX) and has_gguf_name(file)}
    own = own_head_file(model)
    if own in heads:
        return own
    name, bits = _name_and_bits(own)
    near = sorted(x for x in heads if x.parent in model.parents and _name_and_bits(x)[0] == name)
    if has_head or not near:
        return None
    return min(near, key=lambda file: abs(_name_and_bits(file)[1] - bits))


def _name_and_bits(file: PurePath) -> tuple[str, int]:
    found = _QUANTISATION.search(file.stem)
    return (file.stem[: found.start()], int(found[3])) if found else (file.stem, 16)
