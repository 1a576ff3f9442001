"""`mtp-jax generate`: stream one answer, then report its speed and acceptance."""

import time
from collections.abc import Iterator
from dataclasses import replace
from itertools import groupby
from pathlib import Path
from typing import Annotated, Any

import typer

from mtp_jax import LLM, CompletionOutput, SamplingParams
from mtp_jax.cli.flags import with_engine_flags
from mtp_jax.cli.sampling_flags import with_sampling_flags
from mtp_jax.cli.terminal import console, say
from mtp_jax.engine.outputs import acceptance_by_position
from mtp_jax.errors import InputError
from mtp_jax.llm import engine_of
from mtp_jax.text.inert import inert
from mtp_jax.text.stream import TextStream
from mtp_jax.text.tokenizer import Tokenizer
from mtp_jax.utils.text_files import read_text_file

_MAX_PROMPT_BYTES = 64 << 20


@with_engine_flags
@with_sampling_flags()
def generate(
    engine: dict[str, Any],
    sampling: dict[str, Any],
    prompt: Annotated[str, typer.Argument(help="The user's message; - reads standard input.")],
    show_drafts: Annotated[
        bool, typer.Option("--show-drafts", help="Colour the drafts that were accepted.")
    ] = False,
    raw: Annotated[
        bool, typer.Option("--raw", help="Continue the prompt, with no chat template.")
    ] = False,
    seed: Annotated[
        int | None, typer.Option(help="The sampling seed. Default: a random one.")
    ] = None,
) -> None:
    """Stream the answer to a prompt, of up to 512 tokens by default, then show its speed."""
    sampling = {"max_tokens": 512, "seed": seed} | sampling
    SamplingParams(**sampling)  # A bad parameter is refused before the model loads.
    if prompt == "-":
        prompt = read_text_file(Path("-"), _MAX_PROMPT_BYTES).removesuffix("\n")
    if not prompt:
        raise InputError("the prompt is empty")

    engine = {"max_num_seqs": 1, "enable_prefix_caching": False} | engine
    llm = LLM(**engine)
    tokenizer = engine_of(llm).frontend.need_tokenizer("a text prompt")
    llm.add_request(
        "answer",
        prompt if raw else llm.chat_prompt([{"role": "user", "content": prompt}]),
        replace(llm.get_default_sampling_params(), **sampling, trace=True),
    )
    outputs = _outputs(llm)
    printer = _Printer(tokenizer, show_drafts)
    with console(stderr=True).status("Reading the prompt (the first run compiles)"):
        first = next(out for out in outputs if out.steps or out.finish_reason)
    out = first
    start = time.perf_counter()  # After the first decode step, because that step compiles.
    printer.show(out)
    for out in outputs:
        printer.show(out)
    seconds = time.perf_counter() - start
    print(flush=True)
    if out.error:
        say("error", out.error)
        raise typer.Exit(1)
    _summarise(out, (len(out.token_ids) - len(first.token_ids)) / seconds)


def _outputs(llm: LLM) -> Iterator[CompletionOutput]:
    while llm.has_unfinished_requests():
        yield from (result.outputs[0] for result in llm.step())


class _Printer:
    """Prints an answer as it grows, and can colour the text of the drafts that were accepted.

    A character that spans several tokens counts as drafted if its last token was.
    """

    def __init__(self, tokenizer: Tokenizer, colour: bool) -> None:
        self._stream = TextStream(tokenizer, (), keep_stop=False, skip_special=True)
        self._colour = colour
        self._tokens = 0  # How many have been decoded.
        self._printed = 0  # In characters.
        self._drafted: list[bool] = []  # By character.

    def show(self, out: CompletionOutput) -> None:
        step = out.steps[-1] if out.steps else None
        for index in range(self._tokens, len(out.token_ids)):
            self._stream.add(out.token_ids[index], may_stop=False)
            drafted = step is not None and 0 <= index - step.position < step.accepted
            self._drafted += [drafted] * (len(self._stream.text) - len(self._drafted))
        marks = self._drafted[self._printed : len(out.text)]
        marks += [False] * (len(out.text) - self._printed - len(marks))
        for drafted, run in groupby(marks):
            start = self._printed
            self._printed += len(list(run))
            text = inert(out.text[start : self._printed])
            styled = typer.style(text, fg="green", underline=True)
            print(styled if drafted and self._colour else text, end="", flush=True)
        self._tokens = len(out.token_ids)


def _summarise(out: CompletionOutput, speed: float) -> None:
    count = len(out.token_ids)
    steps = out.steps or []
    ending = " (cut off at the limit)" if out.finish_reason == "length" else ""
    noun = "token" if count == 1 else "tokens"
    figures = [f"{count} {noun}{ending}"]
    if speed:
        figures.append(f"{speed:.1f} tokens/s")
    if steps:
        figures.append(f"{(count - 1) / len(steps):.2f} tokens per step")
    lines = ["", ", ".join([*figures, f"seed {out.seed}"])]
    if rates := acceptance_by_position([out]):
        by_position = (f"{position}: {rate:.0%}" for position, rate in enumerate(rates, 1))
        lines.append(f"acceptance by position  {'  '.join(by_position)}")
    console(stderr=True).print("\n".join(lines), style="dim")
