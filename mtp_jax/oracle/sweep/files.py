"""The files of a sweep: saved trials, one to a line, and the one condition that replays a failure.

The field names of these dataclasses, and of those inside them, are the keys in the files.
"""

import json
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any, TypeVar

from pydantic import TypeAdapter, ValidationError

from mtp_jax.errors import InputError, located
from mtp_jax.oracle.inputs.files import read_records
from mtp_jax.oracle.inputs.replies import OutputFields
from mtp_jax.oracle.inputs.request import check_sampling
from mtp_jax.oracle.sweep.conditions import Condition
from mtp_jax.oracle.sweep.metrics import Acceptance

VERSION = 1


@dataclass(frozen=True)
class Replay:
    """All that is needed to send a condition."""

    condition: Condition
    sampling: dict[str, Any]


@dataclass(frozen=True)
class Trial(Replay):
    """A condition that was sent, with its results."""

    rows: list[
        OutputFields
    ]  # In the format that `verify` reads. A request that failed has an `error`.
    recheck: OutputFields  # The request that was sent alone afterwards.
    acceptance: Acceptance | None  # As the server's metrics report it.


Stored = TypeVar("Stored", bound=Replay)


def to_line(value: Replay) -> str:
    return json.dumps({"version": VERSION} | asdict(value), separators=(",", ":")) + "\n"


def read_trials(file: Path) -> list[Trial]:
    trials = [parse_record(place, record, Trial) for place, record in read_records(file)]
    if not trials:
        raise InputError(f"{file} holds no trials")
    return trials


def read_replay(file: Path) -> Replay:
    records = read_records(file)
    if len(records) != 1:
        raise InputError(f"{file} must hold one condition, not {len(records)}")
    place, record = records[0]
    return parse_record(place, record, Replay)


def parse_record(place: str, record: object, kind: type[Stored]) -> Stored:
    """Check one line of a file against `kind`, or raise an InputError that starts with `place`."""
    if not isinstance(record, dict) or record.get("version") != VERSION:
        raise InputError(f"{place} is not from `mtp-jax sweep`, or is from a later release of it")
    with located(place):
        try:
            value = TypeAdapter(kind).validate_python(record)
        except ValidationError as error:
            first = error.errors()[0]
            raise InputError(f"{'.'.join(map(str, first['loc']))}: {first['msg']}") from None
        check_sampling(value.sampling)  # Otherwise the server would be blamed for refusing it.
    return value
