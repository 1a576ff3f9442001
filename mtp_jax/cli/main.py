"""The entry point, which turns errors into messages and exit codes.

A user's mistake gives one line on standard error and exit code 2. Any other error gives its
traceback and exit code 70. Codes 1 and 3 are left to the commands, for their verdicts.
"""

import io
import sys
import traceback
import warnings
from importlib import import_module
from typing import Annotated, NoReturn

import typer

from mtp_jax import __version__
from mtp_jax.cli.terminal import say
from mtp_jax.cli.vllm_flags import from_vllm
from mtp_jax.errors import InputError
from mtp_jax.text.inert import inert

EXIT_BAD_INPUT = 2
EXIT_INTERNAL_ERROR = 70  # EX_SOFTWARE in sysexits.h.

_COMMANDS = (
    "generate",
    "serve",
    "batch",
    "verify",
    "sweep",
    "canary",
    "dump",
    "diff",
    "acceptance",
    "train",
    "convert",
    "bench",
    "plan",
    "doctor",
)
_MODULES = {"diff": "dump"}  # Every other command is in the module of its own name.


def main(arguments: list[str] | None = None) -> NoReturn:
    """Run the command that `arguments` name, which are the process's by default, and exit."""
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")
    if arguments is None:
        arguments = sys.argv[1:]
    with warnings.catch_warnings():
        warnings.showwarning = lambda message, *_: say("warning", message)
        try:
            code = _run(arguments or ["--help"])
        except typer.TyperException as error:
            say("error", error.format_message())
            code = EXIT_BAD_INPUT
        except (InputError, OSError) as error:
            say("error", error)
            code = EXIT_BAD_INPUT
        except Exception:  # Python itself would exit with 1, which here means "corrupted".
            print(inert(traceback.format_exc()), end="", file=sys.stderr)
            say("internal error", "the command did not finish; the traceback above says why")
            code = EXIT_INTERNAL_ERROR
    sys.exit(code)


def _run(arguments: list[str]) -> int:
    command = arguments[0]
    if command == "serve":
        arguments = [command, *from_vllm(arguments[1:])]
    try:
        app = _app(command)  # A command's context has the arguments as its `obj`.
        return app(arguments, prog_name="mtp-jax", standalone_mode=False, obj=arguments) or 0
    except ModuleNotFoundError as error:
        package = error.name
        if not package or "." in package:  # A module missing inside a package is our bug.
            raise
        raise InputError(
            f"`{command}` needs the Python package {package}, which is missing"
        ) from None


def _app(command: str) -> typer.Typer:
    """Build the application. Only `command` is imported, unless the help must list them all."""
    app = typer.Typer(
        add_completion=False,
        pretty_exceptions_enable=False,
        context_settings={"help_option_names": ["-h", "--help"]},
    )
    app.callback()(_about)
    names = [command] if command in _COMMANDS else _COMMANDS
    for name in names:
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
