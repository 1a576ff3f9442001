"""`mtp-jax convert`: from safetensors to Orbax and back, and from GGUF to either."""

from pathlib import Path
from typing import Annotated

import typer

from mtp_jax.checkpoint import convert as converting
from mtp_jax.checkpoint.contents import Contents
from mtp_jax.checkpoint.dequantised import dequantised
from mtp_jax.checkpoint.folder import find_folder, read_config
from mtp_jax.checkpoint.gguf.names import is_gguf
from mtp_jax.checkpoint.load import Checkpoint
from mtp_jax.cli.terminal import say
from mtp_jax.errors import require_choice

NewFolder = Annotated[Path, typer.Option("--output", "-o", help="A folder that is new or empty.")]


def convert(
    output: NewFolder,
    to: Annotated[str, typer.Option(help="orbax or safetensors.")],
    model: Annotated[
        str | None, typer.Option(help="A folder, a GGUF file or a hub id. Default: the demo.")
    ] = None,
) -> None:
    """Write a checkpoint in the other format: each tensor bit for bit, and every other file.

    A GGUF file is dequantised to float32.
    """
    require_choice("--to", to, converting.FILE_FORMATS)
    converting.check_target(find_folder(model, weights=False), output)
    folder = find_folder(model, whole=True)
    Checkpoint.check(folder, read_config(folder), "bfloat16", needs_head=False)
    contents = dequantised(folder) if is_gguf(folder) else Contents.of(folder)
    converting.convert(contents, output, to)
    say("done", f"{len(contents.tensors):,} tensors are in {output}")
