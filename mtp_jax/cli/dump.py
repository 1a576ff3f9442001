"""`mtp-jax dump` and `mtp-jax diff`: find the first layer at which a port departs."""

from dataclasses import asdict
from pathlib import Path
from typing import Annotated, Any

import typer

from mtp_jax.checkpoint.convert import write_safetensors
from mtp_jax.cli.flags import JsonFile, output_file, refuse_overwrite, with_engine_flags, write_json
from mtp_jax.cli.terminal import console, show_table
from mtp_jax.engine.build import build_scorer, sized_for_scoring
from mtp_jax.engine.options import Options
from mtp_jax.errors import InputError, require_choice, require_int, require_real
from mtp_jax.oracle.dumps.compare import DTYPES, compare
from mtp_jax.oracle.dumps.noise import to_metadata
from mtp_jax.oracle.dumps.record import MAX_TOKENS, METADATA, activations, measure_noise
from mtp_jax.oracle.inputs.outputs import Reader
from mtp_jax.oracle.verify import DEFAULT_OPTIONS
from mtp_jax.text.inert import inert

_Dump = Annotated[Path, typer.Argument(exists=True, dir_okay=False)]


@with_engine_flags
def dump(
    engine: dict[str, Any],
    out: Annotated[Path, output_file("--out", "The safetensors file to write.")],
    prompt: Annotated[str | None, typer.Argument(help="The user's message.")] = None,
    raw: Annotated[bool, typer.Option("--raw", help="Use no chat template.")] = False,
    token_ids: Annotated[
        str | None, typer.Option(metavar="1,2,3", help="Token ids to use in place of a prompt.")
    ] = None,
    decode_from: Annotated[
        int | None,
        typer.Option(
            metavar="N",
            help="Prefill only the first N tokens, and feed the rest through decode one by one.",
        ),
    ] = None,
) -> None:
    """Write every layer's activations, recurrent state and routing, and the MTP head's logits."""
    if (prompt is None) == (token_ids is None):
        raise InputError("give either a prompt or --token-ids")
    options = Options(**DEFAULT_OPTIONS | engine)
    reader = Reader(options, {}, prompt)
    if token_ids is not None:
        tokens = reader.prompt({"prompt": _parse_ids(token_ids)})
    elif raw:
        tokens = reader.prompt({"prompt": prompt})
    else:
        tokens = reader.prompt({})  # The reader puts `prompt` in the chat template.
    if len(tokens) > MAX_TOKENS:
        raise InputError(f"a dump takes at most {MAX_TOKENS} tokens, not {len(tokens)}")
    if decode_from is not None:
        require_int("--decode-from", decode_from, 1, len(tokens))
    scorer = build_scorer(sized_for_scoring(options, MAX_TOKENS, reader.limit))
    tensors = activations(scorer, tokens, decode_from)
    noise = to_metadata(measure_noise(scorer, tensors))
    write_safetensors(tensors, out, METADATA | {"dtype": options.dtype} | noise)
    console().print(inert(f"{len(tensors)} tensors of {len(tokens)} tokens are in {out}"))


def _parse_ids(text: str) -> list[int]:
    words = text.strip(" []\n").replace(",", " ").split()
    try:
        ids = [int(word) for word in words]
    except ValueError:
        ids = []
    if not ids:
        raise InputError(f"--token-ids must be integers, as in 1,2,3, not {text!r:.60}")
    return ids


def diff(
    first: _Dump,
    second: _Dump,
    tolerance: Annotated[
        float,
        typer.Option(help="The error that is always allowed, relative to a row's norm."),
    ] = 1e-3,
    dtype: Annotated[
        str,
        typer.Option(
            help=f"Also allow for rounding to this type: {', '.join(DTYPES)}. "
            "auto takes the coarser of the two dumps' own types."
        ),
    ] = "auto",
    json_file: JsonFile = None,
) -> None:
    """Name the first tensor at which two dumps differ. Exits with 1 if there is one."""
    refuse_overwrite([json_file], [first, second])
    require_choice("--dtype", dtype, ("auto", *DTYPES))
    comparison = compare(first, second, require_real("--tolerance", tolerance, 0), dtype)
    differences = comparison.differences
    left_out = comparison.left_out
    cells = [(x.name, "" if x.error is None else f"{x.error:.1e}", x.detail) for x in differences]
    show_table(["tensor", "worst error", "departs"], cells, numbers=False)
    if left_out:
        console().print(inert(f"Not compared: {', '.join(left_out)}"))
    departure = next((x for x in differences if x.departs), None)
    is_rounded = comparison.dtype != "float32"
    if is_rounded and not comparison.noise_is_measured:
        console().print("Neither dump has measured its noise, so all layers got one allowance.")
    if departure is None:
        within = f"{comparison.dtype} rounding error" if is_rounded else f"{tolerance:g}"
        console().print(f"All {len(differences)} tensors agree within {within}.")
    else:
        console().print(f"The first to depart is {departure.name}: {departure.detail}.")
    report = {
        "first_departure": None if departure is None else departure.name,
        "dtype": comparison.dtype,
        "not_compared": left_out,
        "tensors": [asdict(difference) for difference in differences],
    }
    write_json(json_file, report)
    if departure is not None:
        raise typer.Exit(1)
