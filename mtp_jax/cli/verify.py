"""`mtp-jax verify`: judge another engine's saved outputs."""

from pathlib import Path
from typing import Annotated, Any

import typer

from mtp_jax.cli.flags import JsonFile, refuse_overwrite, with_engine_flags
from mtp_jax.cli.sampling_flags import with_sampling_flags
from mtp_jax.cli.verdicts import (
    Baseline,
    EngineDtype,
    EngineName,
    HtmlFile,
    conclude,
    show_sequences,
)
from mtp_jax.oracle.oracle import Oracle
from mtp_jax.oracle.verification import examine

_PANEL = "Sampling (a row's own parameters override these, which override the generation config)"


@with_engine_flags
@with_sampling_flags(panel=_PANEL)
def verify(
    engine: dict[str, Any],
    sampling: dict[str, Any],
    file: Annotated[
        Path,
        typer.Argument(
            exists=True,
            dir_okay=False,
            allow_dash=True,
            help="A file of token ids, saved API replies, the result of a batch, or text. "
            "A dash reads standard input.",
        ),
    ],
    engine_dtype: EngineDtype = "auto",
    engine_name: EngineName = None,
    baseline: Baseline = None,
    requests: Annotated[
        Path | None,
        typer.Option(
            exists=True,
            dir_okay=False,
            help="The input file of the OpenAI batch, if FILE is the result of one.",
        ),
    ] = None,
    prompt: Annotated[
        str | None, typer.Option(help="The user's message, for outputs that have no prompt.")
    ] = None,
    json_file: JsonFile = None,
    html_file: HtmlFile = None,
) -> None:
    """Check another engine's outputs. The exit code is 1 if they are corrupted, and 3 if unsure."""
    refuse_overwrite([json_file, html_file], [file, baseline, requests])
    oracle = Oracle(engine, engine_dtype, sampling, prompt, engine_name)
    judgement, report = examine(oracle, file, baseline, requests, may_be_plain=prompt is not None)
    show_sequences(report, judgement, most=20, only_failed=False)
    conclude(report, judgement, oracle, json_file, html_file)
