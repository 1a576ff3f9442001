"""`mtp-jax verify`: judge another engine's saved outputs."""

from pathlib import Path
from typing import Annotated, Any

import typer

from mtp_jax.cli.flags import JsonFile, refuse_overwrite, with_engine_flags
from mtp_jax.cli.verdicts import Baseline, EngineDtype, HtmlFile, conclude, show_sequences
from mtp_jax.oracle.oracle import Oracle
from mtp_jax.oracle.reading import SAMPLING
from mtp_jax.oracle.verification import examine

_PANEL = "How the outputs were sampled (a row's own come first, the generation config's last)"
_Real = Annotated[float | None, typer.Option(rich_help_panel=_PANEL)]
_Whole = Annotated[int | None, typer.Option(rich_help_panel=_PANEL)]


@with_engine_flags
def verify(
    engine: dict[str, Any],
    file: Annotated[
        Path,
        typer.Argument(
            exists=True,
            dir_okay=False,
            help="JSON Lines, saved replies, a batch's result, or text.",
        ),
    ],
    engine_dtype: EngineDtype = "bfloat16",
    baseline: Baseline = None,
    requests: Annotated[
        Path | None, typer.Option(exists=True, dir_okay=False, help="The batch's input file.")
    ] = None,
    prompt: Annotated[
        str | None, typer.Option(help="The user's message, where the file has no prompt.")
    ] = None,
    json_file: JsonFile = None,
    html_file: HtmlFile = None,
    temperature: _Real = None,
    top_k: _Whole = None,
    top_p: _Real = None,
    min_p: _Real = None,
    presence_penalty: _Real = None,
    frequency_penalty: _Real = None,
    repetition_penalty: _Real = None,
    max_tokens: _Whole = None,
    min_tokens: _Whole = None,
    stop: Annotated[list[str] | None, typer.Option(rich_help_panel=_PANEL)] = None,
    ignore_eos: Annotated[bool | None, typer.Option("--ignore-eos", rich_help_panel=_PANEL)] = None,
) -> None:
    """Say whether another engine's outputs are corrupted. Exits with 1 if so, and 3 if unsure."""
    sampling = {name: x for name, x in locals().items() if name in SAMPLING and x is not None}
    refuse_overwrite([json_file, html_file], [file, baseline, requests])
    oracle = Oracle(engine, engine_dtype, sampling, prompt)
    judgement, report = examine(oracle, file, baseline, requests, plain=prompt is not None)
    show_sequences(report, most=20, only_failed=False)
    conclude(report, judgement, oracle, json_file, html_file)
