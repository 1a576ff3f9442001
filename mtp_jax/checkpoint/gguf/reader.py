"""A GGUF model's metadata, and where its tensors are. Only headers are read."""

import math
import struct
from collections.abc import Mapping
from dataclasses import dataclass
from functools import lru_cache
from pathlib import Path
from typing import Any

import gguf
import numpy as np
from gguf import GGUFValueType as ValueType
from jaxtyping import UInt8

from mtp_jax.checkpoint.gguf.names import HEAD_PREFIX, choose_head, parts_of
from mtp_jax.errors import CheckpointError, first_line
from mtp_jax.quant.base import FLOAT_TENSORS, Shape
from mtp_jax.quant.ggml import TYPES

_MAX_HEADER_BYTES = 256 << 20  # A vocabulary of 250,000 tokens takes 11 MB.
_MAX_ENTRIES = 1 << 16  # Of the metadata, and of the list of tensors.
_LENGTH = struct.Struct("<Q")


@dataclass(frozen=True)
class Stored:
    """A tensor as llama.cpp knows it, but with its axes in NumPy's order."""

    file: Path
    offset: int
    type: str
    shape: Shape

    @property
    def row_bytes(self) -> int:
        inputs, size = gguf.GGML_QUANT_SIZES[gguf.GGMLQuantizationType[self.type]]
        return self.shape[-1] // inputs * size

    @property
    def rows(self) -> int:
        return math.prod(self.shape[:-1])

    def read(self, first: int = 0, count: int | None = None) -> UInt8[np.ndarray, "rows bytes"]:
        """Some rows, which are counted over all axes but the last."""
        size = (self.rows if count is None else count) * self.row_bytes
        data = np.fromfile(self.file, np.uint8, size, offset=self.offset + first * self.row_bytes)
        if len(data) < size:
            raise CheckpointError(f"{self.file} was cut off while it was being read")
        return data.reshape(-1, self.row_bytes)


@dataclass(frozen=True, eq=False)
class Header:
    metadata: Mapping[str, Any]
    value_types: Mapping[str, list[ValueType]]  # For an array, its elements' type comes second.
    tensors: Mapping[str, Stored]


@dataclass(frozen=True)
class GgufModel(Header):
    files: list[Path]  # The parts of a split set, or just one file.
    head_file: Path | None

    @property
    def has_head(self) -> bool:
        """The metadata may promise a head that the files lack."""
        return any(".nextn." in name for name in self.tensors)


def read_model(file: Path) -> GgufModel:
    """The model that starts with `file`, and the MTP head that lies beside it, if any."""
    files = parts_of(file)
    first = _read_header(files[0])
    if (count := first.metadata.get("split.count") or 1) != len(files):
        raise CheckpointError(
            f"{file} is one of {count!r:.20} parts, which must be named as llama.cpp names them, "
            "such as model-00001-of-00002.gguf"
        )
    tensors = dict(first.tensors)
    for part in files[1:]:
        more = _read_header(part).tensors
        if twice := more.keys() & tensors.keys():
            raise CheckpointError(f"tensor {min(twice)} is in {part}, and in an earlier part too")
        tensors |= more
    model = GgufModel(first.metadata, first.value_types, tensors, files, None)
    folders = [file.parent, *file.parents[1:2]] if len(files) > 1 else [file.parent]
    beside = [one for folder in folders for one in folder.glob(f"{HEAD_PREFIX}*")]
    if head_file := choose_head(beside, file, has_head=model.has_head):
        return GgufModel(
            first.metadata, first.value_types, _with_head(tensors, head_file), files, head_file
        )
    return model


def _with_head(tensors: Mapping[str, Stored], file: Path) -> dict[str, Stored]:
    """A head's file also has copies of the model's tables, which are not needed here."""
    head = {name: x for name, x in _read_header(file).tensors.items() if name.startswith("blk.")}
    old, new = (
        {name.split(".nextn.")[0] for name in x if ".nextn." in name} for x in (tensors, head)
    )
    kept = {name: x for name, x in tensors.items() if ".".join(name.split(".")[:2]) not in old}
    if not new or head.keys() & kept.keys():
        raise CheckpointError(
            f"{file} is named as this model's MTP head, but is none; move it away"
        )
    return kept | head


def _read_header(file: Path) -> Header:
    if not file.is_file():
        raise CheckpointError(f"{file} is missing")
    status = file.stat()
    return _parse(file.absolute(), status.st_size, status.st_mtime_ns)


@lru_cache(8)
def _parse(file: Path, size: int, changed: int) -> Header:
    try:
        reader = _Reader(file)
        fields = {key: x for key, x in reader.fields.items() if not key.startswith("GGUF.")}
        metadata = {key: reader.value(field) for key, field in fields.items()}
    except (ValueError, KeyError, IndexError, OverflowError, struct.error, OSError) as error:
        raise CheckpointError(
            f"{file} is cut off, damaged or a Git LFS pointer; fetch it again "
            f"({first_line(error):.200})"
        ) from error
    tensors = {}
    for field in reader.listed:
        *_, dimensions, type_id, offset = (part.tolist() for part in field.parts)
        name = field.name
        shape = tuple(dimensions[::-1])
        tensor = Stored(file, int(reader.data_offset) + offset[0], _type_name(type_id[0]), shape)
        if tensor.type not in TYPES and tensor.type not in FLOAT_TENSORS:
            raise CheckpointError(
                f"{file}: tensor {name} is {tensor.type}, but the supported types are "
                f"{', '.join([*FLOAT_TENSORS, *TYPES])}"
            )
        block = TYPES[tensor.type].inputs if tensor.type in TYPES else 1
        if name in tensors or not shape or 0 in shape or shape[-1] % block:
            raise CheckpointError(f"{file} is damaged: tensor {name} is misshapen or listed twice")
        if tensor.offset + tensor.rows * tensor.row_bytes > size:
            raise CheckpointError(f"{file} is cut off before the end of tensor {name}")
        tensors[name] = tensor
    return Header(metadata, {key: field.types for key, field in fields.items()}, tensors)


def _type_name(number: int) -> str:
    names = {kind.value: kind.name for kind in gguf.GGMLQuantizationType}
    return names.get(number, f"of type {number}")


class _Reader(gguf.GGUFReader):
    """The package's reader makes arrays of each token, which for Qwen takes seconds and 400 MB.

    This one reads a whole list at once, and leaves the tensors' data alone.
    """

    def value(self, field: gguf.ReaderField) -> Any:
        if field.types[0] == ValueType.ARRAY:
            return field.parts[-1].tolist()
        if field.types[0] == ValueType.FLOAT32:
            return float(str(field.parts[-1][0]))  # This gives 1e-06, and not 9.99999997e-07.
        return field.contents()

    def _get_field_parts(self, orig_offs: int, raw_type: int) -> Any:
        if raw_type != ValueType.ARRAY:
            return super()._get_field_parts(orig_offs, raw_type)
        header = self.data[:_MAX_HEADER_BYTES].data
        kind, count = struct.unpack_from("<IQ", header, orig_offs)
        at = orig_offs + 12
        if kind == ValueType.STRING and count <= len(header) // _LENGTH.size:
            texts = []
            for _ in range(count):
                start = at + _LENGTH.size
                at = start + _LENGTH.unpack_from(header, at)[0]
                texts.append(str(header[start:at], "utf-8"))
            values = np.array(texts, object)
        else:
            values = np.frombuffer(header, self.gguf_scalar_to_np[ValueType(kind)], count, at)
            at += values.nbytes
        return at - orig_offs, [values], [0], [ValueType.ARRAY, ValueType(kind)]

    def _build_fields(self, offs: int, count: int) -> int:
        if self.byte_order != "I":
            raise ValueError("it is big-endian")
        if max(count, self.fields["GGUF.tensor_count"].contents()) > _MAX_ENTRIES:
            raise ValueError(f"it has more than {_MAX_ENTRIES} keys or tensors")
        return super()._build_fields(offs, count)

    def _build_tensors(self, start_offs: int, fields: list[gguf.ReaderField]) -> None:
        self.listed = fields
