"""Printing text that a user or a model wrote, which must not act on the terminal."""

import os
import sys
from collections.abc import Iterable, Sequence

from rich import box
from rich.console import Console
from rich.table import Table

from mtp_jax.text.inert import inert


def say(kind: str, message: object) -> None:
    """One line on standard error."""
    print(f"mtp-jax: {kind}: {inert(' '.join(str(message).split()))}", file=sys.stderr)


def console(*, stderr: bool = False) -> Console:
    """A console that reads no markup in what it prints."""
    return Console(stderr=stderr, markup=False, emoji=False, highlight=False, soft_wrap=True)


def show_table(
    headings: Sequence[str], rows: Iterable[Sequence[object]], *, numbers: bool = True
) -> None:
    """With `numbers`, every column but the first is aligned to the right."""
    table = Table(box=box.SIMPLE_HEAD, pad_edge=False, collapse_padding=True)
    for index, heading in enumerate(headings):
        table.add_column(heading, justify="right" if numbers and index else "left", overflow="fold")
    for row in rows:
        table.add_row(*(inert(str(cell)) for cell in row))
    out = console()
    if not out.is_terminal and "COLUMNS" not in os.environ:  # A file has no edge to wrap at.
        out.width = 200
    out.print(table, soft_wrap=False)
