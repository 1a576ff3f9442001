"""`mtp-jax batch`: answer a file of prompts."""

from pathlib import Path
from typing import Annotated, Any

import typer

from mtp_jax.cli import data_flags
from mtp_jax.cli.flags import json_object, output_file, with_engine_flags
from mtp_jax.cli.sampling_flags import with_sampling_flags
from mtp_jax.cli.terminal import say
from mtp_jax.errors import InputError
from mtp_jax.records.rows import RowOptions
from mtp_jax.sampling.structured import MAX_CHARACTERS
from mtp_jax.utils.text_files import read_text_file


@with_engine_flags
@with_sampling_flags("n", "logprobs", "prompt_logprobs")
def batch(
    engine: dict[str, Any],
    sampling: dict[str, Any],
    file: data_flags.DataFile,
    output: Annotated[
        Path, output_file("--output", "The answers, as JSON Lines in the input's order.", "-o")
    ],
    seed: data_flags.Seed = 0,
    file_format: data_flags.Format = None,
    prompt_column: data_flags.PromptColumn = None,
    chat: data_flags.Chat = False,
    system: data_flags.System = None,
    chat_template_kwargs: data_flags.TemplateKwargs = "{}",
    json_schema: Annotated[
        str | None,
        typer.Option(metavar="FILE|JSON", help="The schema of every answer whose row has no form."),
    ] = None,
    score: Annotated[
        bool,
        typer.Option("--score", help="Give each row's log-probabilities, and generate nothing."),
    ] = False,
    ray: Annotated[
        str | None, typer.Option(metavar="ADDRESS", help="Run on Ray: auto, local or HOST:PORT.")
    ] = None,
    replicas: Annotated[
        int | None,
        typer.Option(
            min=1, help="How many engines to run on Ray. Default: as many as fit its GPUs, or 1."
        ),
    ] = None,
) -> None:
    """Answer a file of prompts. Repeat the command to resume. Exits with 1 if any row failed."""
    from mtp_jax.batch.job import Job
    from mtp_jax.batch.run import Cluster, check_output, run_batch

    if replicas and not ray:
        raise InputError("--replicas needs --ray")
    variables = json_object("chat_template_kwargs", chat_template_kwargs) or {}
    if score and (sampling or json_schema):
        given = next(iter(sampling), "json_schema").replace("_", "-")
        raise InputError(f"--score generates nothing, so --{given} does not apply")
    if json_schema is not None:
        sampling = sampling | {"structured_outputs": {"json": _schema(json_schema)}}
    options = RowOptions(sampling, seed, prompt_column, chat, system, variables)
    job = Job(engine, options, scores=score)
    check_output(output, file)
    with data_flags.data_file(file, file_format, prompt_column) as layout:
        meter = run_batch(layout, output, job, Cluster(ray, replicas) if ray else None)
    earlier = f" ({meter.resumed_rows:,} were done before)" if meter.resumed_rows else ""
    say("done", f"{meter}{earlier}, read as {layout.format}")
    totals = meter.totals
    if totals.cut_off:
        say("note", f"{totals.cut_off:,} samples were cut off at --max-tokens or the context")
    if totals.failed:
        say("error", f'{totals.failed:,} rows failed; each has an "error" in {output}')
        raise typer.Exit(1)


def _schema(given: str) -> Any:
    is_json = given.lstrip().startswith("{")
    text = given if is_json else read_text_file(Path(given), 4 * MAX_CHARACTERS)
    schema = json_object("json_schema", text)
    if schema is None:
        raise InputError("--json-schema must be a JSON object, not null")
    return schema
