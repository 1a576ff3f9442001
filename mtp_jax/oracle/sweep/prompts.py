"""The prompts that a sweep sends: built-in questions, or the user's own."""

from collections.abc import Iterable
from pathlib import Path

from mtp_jax.errors import InputError, located
from mtp_jax.oracle.inputs.files import MAX_BYTES, LocatedRecord, read_records
from mtp_jax.oracle.inputs.outputs import Reader
from mtp_jax.utils.json_fields import require_object
from mtp_jax.utils.text_files import read_text_file

_QUESTIONS = (
    "Read the file and return its lines.",
    "Write a function that merges two sorted lists, and explain how it works.",
    "Parse a date such as 1999-12-31, and raise an error if it is not valid.",
    "Why is the sky blue by day and red at sunset?",
    "A train goes 180 km in 2 hours, then 70 km in half an hour. What is its mean speed?",
    "Remove the oldest entries from the cache until it fits its limit.",
    "Write a short story about a lighthouse keeper who finds a map.",
    "Compare TCP and UDP, and say when each is the better choice.",
    "Return the greatest common divisor of two integers.",
    "Translate into French: The museum is closed on Mondays, but the garden stays open.",
    "Send the request, wait for the reply and close the connection.",
    "List the steps of baking bread, with the reason for each.",
    "Walk a tree of folders and yield each file that matches a pattern.",
)


def read_prompts(file: Path | None, reader: Reader) -> list[list[int]]:
    """Return the token ids of the prompts.

    A `.json` or `.jsonl` file holds records as `verify` reads them. Any other file has one user's
    message on each line.
    """
    if file is None:
        records = _line_records("the built-in prompts", _QUESTIONS)
    elif file.suffix.lower() in (".json", ".jsonl"):
        records = read_records(file)
    else:
        records = _line_records(str(file), read_text_file(file, MAX_BYTES).splitlines())

    prompts = []
    for place, record in records:
        with located(place):
            if isinstance(record, str):
                record = {"messages": [{"role": "user", "content": record}]}
            fields = require_object("a record", record)
            request = require_object("body", fields.get("body", fields))
            prompts.append(reader.prompt(request))
    if not prompts:
        raise InputError(f"{file} holds no prompt")
    return prompts


def _line_records(name: str, lines: Iterable[str]) -> list[LocatedRecord]:
    numbered = enumerate(map(str.strip, lines), 1)
    return [(f"{name}, line {number}", line) for number, line in numbered if line]
