"""The flags of the commands that read a file of prompts."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Annotated

import typer

from mtp_jax.errors import InputError
from mtp_jax.records.layout import Layout, find_layout
from mtp_jax.records.prompts import wanted_columns
from mtp_jax.records.source import opened

_PANEL = "Input"
DataFile = Annotated[
    Path,
    typer.Argument(
        exists=True,
        dir_okay=False,
        allow_dash=True,
        help="JSON Lines, JSON, CSV, Parquet or text, plain or in gzip; - reads standard input.",
    ),
]
Format = Annotated[
    str | None,
    typer.Option(
        "--format", help="json, csv, parquet or text. Default: detected.", rich_help_panel=_PANEL
    ),
]
PromptColumn = Annotated[
    str | None,
    typer.Option(help="The prompts' column, if it has an unusual name.", rich_help_panel=_PANEL),
]
Chat = Annotated[
    bool,
    typer.Option("--chat", help="Take a text prompt as a user's message.", rich_help_panel=_PANEL),
]
System = Annotated[
    str | None,
    typer.Option(
        help="A system message for chats that have none; implies --chat.", rich_help_panel=_PANEL
    ),
]
TemplateKwargs = Annotated[
    str,
    typer.Option(
        metavar="JSON",
        help="Variables for the chat template. A row may override them.",
        rich_help_panel=_PANEL,
    ),
]
Seed = Annotated[int, typer.Option(help="Each row's seed is derived from this and the row's id.")]


@contextmanager
def data_file(
    file: Path,
    form: str | None,
    column: str | None,
    usual: Sequence[str] = wanted_columns(None),
    flag: str = "--prompt-column",
) -> Iterator[Layout]:
    """Open a file of prompts and detect its layout, unless `form` gives the format.

    A table's header is recognised by `column`, or else by one of the `usual` columns. `flag` is
    the flag with which the user names `column`.
    """
    with opened(file) as source:
        wanted = wanted_columns(column) if column else usual
        layout = find_layout(source, wanted, form, f"; name it with {flag}")
        if column and layout.format == "text" and form is None:
            raise InputError(f"{source} has no header with the column {column!r:.60}")
        yield layout
