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
    job = Job(engine, RowOptions(sampling, seed, prompt_column, chat, system, variables))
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
