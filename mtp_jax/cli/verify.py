"""`mtp-jax verify`: judge another engine's saved outputs. `sweep` shares its flags and report."""

from pathlib import Path
from typing import Annotated, Any, NoReturn

import typer

from mtp_jax.cli.flags import JsonFile, output_file, refuse_overwrite, with_engine_flags, write_json
from mtp_jax.cli.sampling_flags import with_sampling_flags
from mtp_jax.cli.terminal import console, say
from mtp_jax.oracle.inputs.request import ENGINES
from mtp_jax.oracle.report.contents import Report, describe_origin, describe_parameters, explain
from mtp_jax.oracle.report.page import write_page
from mtp_jax.oracle.scoring.precision import PRECISIONS
from mtp_jax.oracle.verdict.decide import Judgement
from mtp_jax.oracle.verify import Oracle, examine
from mtp_jax.text.inert import inert
from mtp_jax.utils.credentials import shown_command

_PANEL = "Sampling (a row's own parameters override these, which override the generation config)"

EngineDtype = Annotated[
    str,
    typer.Option(
        help=f"The type that the other engine computes in: {', '.join(PRECISIONS)}. "
        "auto is bfloat16, unless engines quantise the checkpoint's activations."
    ),
]
EngineName = Annotated[
    str | None,
    typer.Option(
        "--engine", help=f"The other engine, if its replies do not show it: {', '.join(ENGINES)}."
    ),
]
Baseline = Annotated[
    Path | None,
    typer.Option(
        exists=True,
        dir_okay=False,
        help="Outputs of the same engine with speculation off. They calibrate the tolerances for "
        "a quantisation that --engine-dtype does not cover.",
    ),
]
HtmlFile = Annotated[
    Path | None, output_file("--html", "Write a page for a bug report to this file.")
]
_EXIT_CODES = {"exact": 0, "noise": 0, "corrupted": 1, "faulty": 1, "inconclusive": 3}
_COLOURS = {0: "green", 1: "red", 3: "yellow"}


@with_engine_flags
@with_sampling_flags(panel=_PANEL)
def verify(
    context: typer.Context,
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
    conclude(context, report, judgement, oracle, json_file, html_file)


def show_sequences(report: Report, judgement: Judgement, most: int, *, only_failed: bool) -> None:
    """Print the sampling parameters, and then the verdicts on at most `most` outputs."""
    for sentence in describe_parameters(judgement):
        _print_line(sentence)
    sequences = report["sequences"]
    if only_failed:
        sequences = [sequence for sequence in sequences if sequence["verdict"] == "corrupted"]
    for sequence in sorted(sequences, key=_urgency)[:most]:
        _print_line(f"Output {sequence['id']} ({sequence['verdict']}): {explain(sequence)}")
    if len(sequences) > most:
        _print_line(f"Pass --json to see {len(sequences) - most} more.")


def conclude(
    context: typer.Context,
    report: Report,
    judgement: Judgement,
    oracle: Oracle,
    json_file: Path | None,
    html_file: Path | None,
) -> NoReturn:
    """Print the summary, write the files that were asked for, and exit with the verdict's code."""
    report = report | {"command": shown_command(context.obj)}
    _print_line(describe_origin(report))
    for warning in report["warnings"]:
        say("warning", warning)
    for finding in report.get("findings", ()):
        _print_line(finding)
    for cause in judgement.diagnosis:
        _print_line(f"Diagnosis: {cause}")
    code = _EXIT_CODES[report["verdict"]]
    _print_line(report["summary"], style=f"bold {_COLOURS[code]}")
    write_json(json_file, report)
    if html_file:
        write_page(html_file, report, judgement, oracle.reader.frontend)
    raise typer.Exit(code)


def _urgency(sequence: Report) -> tuple[bool, bool, bool]:
    """A sort key. Corrupted outputs come first, then inconclusive ones, and loops before others."""
    verdict = sequence["verdict"]
    return verdict != "corrupted", verdict != "inconclusive", not sequence["loop"]


def _print_line(text: str, style: str | None = None) -> None:
    """Line breaks are escaped, so that an id or a server's error cannot pass for a line of ours."""
    console().print(inert(text).replace("\n", "\\n"), style=style)
