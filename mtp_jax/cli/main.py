"""The entry point. A user's mistake is one line on standard error and exit code 2."""

import io
import sys
import warnings
from importlib import import_module
from typing import Annotated, NoReturn

import typer

from mtp_jax import __version__
from mtp_jax.cli.terminal import say
from mtp_jax.cli.vllm_flags import from_vllm

_COMMANDS = (
    *("generate", "serve", "batch", "verify", "sweep", "dump", "diff", "acceptance"),
    *("train", "convert", "bench", "plan", "doctor"),
)
_MODULES = {"diff": "dump"}  # Every other command is in the module of its own name.


def _app(wanted: str) -> typer.Typer:
    """Only the command that is to run is imported. The help needs them all."""
    app = typer.Typer(
        add_completion=False,
        pretty_exceptions_enable=False,
        context_settings={"help_option_names": ["-h", "--help"]},
    )
    app.callback()(_about)
    for name in [wanted] if wanted in _COMMANDS else _COMMANDS:
        module = import_module(f"mtp_jax.cli.{_MODULES.get(name, name)}")
        app.command()(getattr(module, name))
    return app


def _show_version(wanted: bool) -> None:
    if wanted:
        print(f"mtp-jax {__version__}")
        raise typer.Exit


def _about(
    version: Annotated[
        bool, typer.Option("--version", callback=_show_version, help="Show the version.")
    ] = False,
) -> None:
    """Bit-reproducible MTP speculative decoding for Qwen3-Next."""


def main(arguments: list[str] | None = None) -> NoReturn:
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")
    arguments = (sys.argv[1:] if arguments is None else arguments) or ["--help"]
    code = 2
    with warnings.catch_warnings():
        warnings.showwarning = lambda message, *_: say("warning", message)
        try:
            if arguments[:1] == ["serve"]:
                arguments = ["serve", *from_vllm(arguments[1:])]
            app = _app(arguments[0])
            code = app(arguments, prog_name="mtp-jax", standalone_mode=False) or 0
        except typer.TyperException as error:
            say("error", error.format_message())
        except (ValueError, OSError) as error:
            say("error", error)
        except ModuleNotFoundError as error:
            package = (error.name or "mtp_jax").partition(".")[0]
            if package in ("mtp_jax", "mtp_serve"):
                raise
            say("error", f"`{arguments[0]}` needs the Python package {package}, which is missing")
    sys.exit(code)
