"""`mtp-jax train`: fine-tune a checkpoint's MTP head, or give it one."""

import time
from functools import partial
from typing import Annotated, Any

import typer

from mtp_jax.cli import data_flags
from mtp_jax.cli.convert import NewFolder
from mtp_jax.cli.flags import with_engine_flags
from mtp_jax.cli.terminal import say


def _option(purpose: str) -> Any:
    return typer.Option(help=purpose, rich_help_panel="Training")


@with_engine_flags
def train(
    engine: dict[str, Any],
    file: data_flags.DataFile,
    output: NewFolder,
    file_format: data_flags.Format = None,
    text_column: Annotated[
        str | None, typer.Option(help="The column with a text or a chat.", rich_help_panel="Input")
    ] = None,
    epochs: Annotated[float, _option("The number of passes over the data.")] = 1,
    steps: Annotated[int | None, _option("The number of steps, in place of --epochs.")] = None,
    batch_size: Annotated[int, _option("The number of rows in a step.")] = 8,
    max_length: Annotated[int, _option("The most tokens in a row, and so in an example.")] = 1024,
    learning_rate: Annotated[
        float | None, _option("Default: 0.15 / hidden size; for a new head, 1 / that size.")
    ] = None,
    depths: Annotated[int, _option("The number of drafts in each chain.")] = 3,
    temperature: Annotated[
        float | None, _option("The one that you will sample at. Default: the generation config's.")
    ] = None,
    seed: Annotated[int, _option("Seeds the order of the rows and a new head's weights.")] = 0,
    report_every: Annotated[
        int,
        typer.Option(
            min=1, help="Steps between reports and checkpoints.", rich_help_panel="Training"
        ),
    ] = 100,
) -> None:
    """Train the MTP head on text, chats or a batch's output. Repeat the command to resume."""
    from mtp_jax.training.examples import COLUMNS
    from mtp_jax.training.tuning import Recipe, tune_head  # Importing Orbax takes a second.
    from mtp_jax.training.work_folder import work_folder

    recipe = Recipe(steps, epochs, batch_size, max_length, learning_rate, depths, temperature, seed)
    start = time.monotonic()

    def report(step: int, metrics: dict[str, float]) -> None:
        rates = [metrics[f"held_out_acceptance_{depth + 1}"] for depth in range(depths)]
        acceptance = " ".join(f"{rate:.3f}" for rate in rates)
        loss = f"loss {metrics['loss']:.4f}, " if "loss" in metrics else ""
        print(
            f"step {step}, {time.monotonic() - start:.0f} s: {loss}held-out loss "
            f"{metrics['held_out_loss']:.4f}, acceptance {acceptance}",
            flush=True,
        )

    with data_flags.data_file(file, file_format, text_column, COLUMNS, "--text-column") as layout:
        note = partial(say, "note")
        tune_head(layout, text_column, output, engine, recipe, report_every, note, report)
    say("done", f"the checkpoint is {output}; {work_folder(output)} is no longer needed")
