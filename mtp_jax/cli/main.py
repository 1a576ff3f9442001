"""The entry point. A user's mistake is one line on standard error and exit code 2."""

import io
import sys
import warnings
from typing import Annotated, NoReturn

import typer

from mtp_jax import __version__
from mtp_jax.cli.acceptance import acceptance
from mtp_jax.cli.batch import batch
from mtp_jax.cli.bench import bench
from mtp_jax.cli.convert import convert
from mtp_jax.cli.doctor import doctor
from mtp_jax.cli.dump import diff, dump
from mtp_jax.cli.generate import generate
from mtp_jax.cli.plan import plan
from mtp_jax.cli.serve import serve
from mtp_jax.cli.sweep import sweep
from mtp_jax.cli.terminal import say
from mtp_jax.cli.train import train
from mtp_jax.cli.verify import verify
from mtp_jax.cli.vllm_flags import from_vllm

app = typer.Typer(
    add_completion=False,
    pretty_exceptions_enable=False,
    context_settings={"help_option_names": ["-h", "--help"]},
)
app.command()(generate)
app.command()(serve)
app.command()(batch)
app.command()(verify)
app.command()(sweep)
app.command()(dump)
app.command()(diff)
app.command()(acceptance)
app.command()(train)
app.command()(convert)
app.command()(bench)
app.command()(plan)
app.command()(doctor)


def _show_version(wanted: bool) -> None:
    if wanted:
        print(f"mtp-jax {__version__}")
        raise typer.Exit


@app.callback()
def _about(
    version: Annotated[
        bool, typer.Option("--version", callback=_show_version, help="Show the version.")
    ] = False,
) -> None:
    """Bit-reproducible MTP speculative decoding for Qwen3-Next."""


def main(arguments: list[str] | None = None) -> NoReturn:
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")
    arguments = sys.argv[1:] if arguments is None else arguments
    with warnings.catch_warnings():
        warnings.showwarning = lambda message, *_: say("warning", message)
        try:
            if arguments[:1] == ["serve"]:
                arguments = ["serve", *from_vllm(arguments[1:])]
            sys.exit(app(arguments or ["--help"], prog_name="mtp-jax", standalone_mode=False) or 0)
        except typer.TyperException as error:
            say("error", error.format_message())
        except (ValueError, OSError) as error:
            say("error", error)
    sys.exit(2)
