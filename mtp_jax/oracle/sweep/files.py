"""What a sweep stores: its trials, one to a line, and the one condition that replays a failure."""

import json
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any, TypeVar

from pydantic import TypeAdapter, ValidationError

from mtp_jax.errors import InputError
from mtp_jax.oracle.reading import check_sampling
from mtp_jax.oracle.records import Placed, read_records
from mtp_jax.oracle.replies import Row
from mtp_jax.oracle.sweep.acceptance import Acceptance
from mtp_jax.oracle.sweep.conditions import Condition

VERSION = 1
T = TypeVar("T")


@dataclass(frozen=True)
class Replay:
    condition: Condition
    sampling: dict[str, Any]

    def __post_init__(self) -> None:
        check_sampling(self.sampling)  # Or the server would be blamed for refusing it.


@dataclass(frozen=True)
class Trial(Replay):
    rows: list[Row]  # As `verify` reads them; one that failed has an `error`.
    recheck: Row
    acceptance: Acceptance | None


def stored(value: Replay) -> str:
    return json.dumps({"version": VERSION} | asdict(value), separators=(",", ":")) + "\n"


def read_trials(file: Path) -> list[Trial]:
    if not (trials := [_parsed(record, Trial) for record in read_records(file)]):
        raise InputError(f"{file} holds no trials")
    return trials


def read_replay(file: Path) -> Replay:
    if len(records := read_records(file)) != 1:
        raise InputError(f"{file} must hold one condition, not {len(records)}")
    return _parsed(records[0], Replay)


def _parsed(placed: Placed, kind: type[T]) -> T:
    place, record = placed
    if not isinstance(record, dict) or record.get("version") != VERSION:
        raise InputError(f"{place} is not from `mtp-jax sweep`, or is from a later release of it")
    try:
        return TypeAdapter(kind).validate_python(record)
    except ValidationError as error:
        fault = error.errors()[0]
        parts = place, ".".join(map(str, fault["loc"])), fault["msg"]
        raise InputError(": ".join(filter(None, parts))) from None
