"""The folder beside a training run's output, in which the run keeps what it needs to resume.

It holds `run.json`, which identifies the run, and `state/`, with the latest Orbax checkpoint.
Users keep it, so later releases must read this version.
"""

import json
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from mtp_jax.checkpoint.folder import read_json
from mtp_jax.errors import InputError
from mtp_jax.utils.atomic import locked_folder, write_atomically

VERSION = 1
_IDENTITY = "run.json"
_STATE = "state"


def work_folder(target: Path) -> Path:
    real = target.resolve()
    return real.with_name(real.name + ".training")


@contextmanager
def open_work_folder(target: Path, identity: dict[str, Any]) -> Iterator[Path]:
    """Lock the work folder of the output `target`, and give the path for its checkpoints.

    `identity` holds everything that decides the trained weights. A folder that has a checkpoint
    from a run with another identity is refused.
    """
    identity = json.loads(json.dumps({"version": VERSION} | identity))  # As it would be read back.
    with locked_folder(work_folder(target), target) as folder:
        has_checkpoint = any((folder / _STATE).glob("[0-9]*"))
        if not has_checkpoint:
            if any(file.name not in (_IDENTITY, _STATE) for file in folder.glob("[!.]*")):
                raise InputError(f"{folder} is not from `mtp-jax train`; name another output")
            write_atomically(folder / _IDENTITY, json.dumps(identity, indent=2).encode())
        stored = read_json(folder / _IDENTITY)
        for name, value in identity.items():
            if stored.get(name) != value:
                raise InputError(
                    f"{folder} was begun with another {name.replace('_', ' ')}: "
                    f"{stored.get(name)!s:.20}, not {value!s:.20}; "
                    "delete it to start again, or name another output"
                )
        yield folder / _STATE
