"""`mtp-jax train`: train a checkpoint's MTP head, or a DFlash drafter for it."""

import time
from functools import partial
from typing import Annotated, Any

import typer

from mtp_jax.cli import data_flags
from mtp_jax.cli.convert import NewFolder
from mtp_jax.cli.flags import number_list, with_engine_flags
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
    loss_vocab_size: Annotated[
        int | None, _option("Train on only each row's likeliest tokens, which is faster.")
    ] = None,
    temperature: Annotated[
        float | None, _option("The one that you will sample at. Default: the generation config's.")
    ] = None,
    seed: Annotated[int, _option("Seeds the order of the rows and a new head's weights.")] = 0,
    method: Annotated[
        str | None, _option("dflash or dflash2: train a new block drafter, and not the MTP head.")
    ] = None,
    layers: Annotated[
        int | None, _option("The new drafter's layers. Default: 5, or fewer for a small model.")
    ] = None,
    block_size: Annotated[int | None, _option("Its drafts, plus one. Default: 8.")] = None,
    target_layers: Annotated[
        str | None, _option("The layers that it reads, as in 1,8,15. Default: evenly spaced.")
    ] = None,
    report_every: Annotated[
        int,
        typer.Option(
            min=1, help="Steps between reports and checkpoints.", rich_help_panel="Training"
        ),
    ] = 100,
) -> None:
    """Train a drafter on text, chats or a batch's output. Repeat the command to resume."""
    from mtp_jax.training.examples import COLUMNS
    from mtp_jax.training.tuning import Recipe, tune  # Importing Orbax takes a second.
    from mtp_jax.training.work_folder import work_folder

    layer_ids = (
        None if target_layers is None else number_list("--target-layers", target_layers, 0, 1023)
    )
    schedule = steps, epochs, batch_size, max_length, learning_rate
    dflash = method, layers, block_size, layer_ids
    recipe = Recipe(*schedule, depths, temperature, seed, *dflash, loss_vocab_size)
    start = time.monotonic()

    def report(step: int, metrics: dict[str, float]) -> None:
        count = sum("acceptance" in name for name in metrics)
        rates = [metrics[f"held_out_acceptance_{depth + 1}"] for depth in range(count)]
        acceptance = " ".join(f"{rate:.3f}" for rate in rates)
        loss = f"loss {metrics['loss']:.4f}, " if "loss" in metrics else ""
        print(
            f"step {step}, {time.monotonic() - start:.0f} s: {loss}held-out loss "
            f"{metrics['held_out_loss']:.4f}, acceptance {acceptance}",
            flush=True,
        )

    with data_flags.data_file(file, file_format, text_column, COLUMNS, "--text-column") as layout:
        note = partial(say, "note")
        tune(layout, text_column, output, engine, recipe, report_every, note, report)
    say("done", f"the checkpoint is {output}; {work_folder(output)} is no longer needed")
