"""Tries each new grammar in another process, under limits on time, memory and depth.

llguidance recurses without a bound and can allocate gigabytes, and no thread can be stopped. So
this process compiles only a grammar that a trial has survived. A helper process, which has not
imported JAX, forks once for each trial. It has a vocabulary of only bytes and special tokens, which
takes no time to load.
"""

import atexit
import os
import pickle
import random
import resource
import signal
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from functools import lru_cache, partial
from pathlib import Path
from types import SimpleNamespace
from typing import Any, NamedTuple

from mtp_jax.constraints.grammars import GrammarRequest, failure_of, grammar_of, new_matcher
from mtp_jax.constraints.loose_tools import enforceable, has_loose_tools
from mtp_jax.errors import InputError

MAX_SECONDS = 0.8  # Of the processor's time, so that a busy machine refuses no more.
MAX_BYTES = 256 << 20
_COPIES = 8  # Each running sequence has its own copy, so the limits must hold several.
_STEPS = 32
_LEAST_STACK_BYTES = 2 << 20  # What a thread has if the size of the stack is unlimited.
_RSS_UNIT = 1 if sys.platform == "darwin" else 1024
# The empty package takes the place of the real one, which imports JAX.
_LAUNCH = """
import sys, types
sys.modules["mtp_jax"] = types.ModuleType("mtp_jax")
sys.modules["mtp_jax"].__path__ = [sys.argv[1]]
from mtp_jax.constraints.trial import serve
serve()
"""
_TOO_DEEP = "it is nested too deeply, or its rules refer to one another in too long a chain"
_DEATHS: dict[int, str] = {
    signal.SIGPROF: f"it is too complex to compile in {MAX_SECONDS} s",
    signal.SIGSEGV: _TOO_DEEP,
    signal.SIGBUS: _TOO_DEEP,
}
_TOO_LARGE = f"it is too complex to compile in {MAX_BYTES >> 20} MiB of memory"


@dataclass(frozen=True)
class Outline:
    """The part of a vocabulary that a trial uses. The tokens keep their ids."""

    size: int
    single_bytes: tuple[tuple[int, bytes], ...]
    special: tuple[tuple[int, bytes], ...]
    end_token: int


class Survivor(NamedTuple):
    grammar: str
    peak_bytes: int  # Roughly the most memory that its trial took.


_idle: list[Any] = []  # The helpers that no thread is using.


def tried(request: GrammarRequest, outline: Outline) -> Survivor:
    """Write and try the grammar, or raise InputError. Trials from several threads run at once."""
    helper = _a_helper()
    try:
        helper.stdin.write(pickle.dumps((request, outline)))
        helper.stdin.flush()
        outcome = pickle.load(helper.stdout)
    except BaseException:
        _stop(helper)
        raise
    _idle.append(helper)
    if isinstance(outcome, Survivor):
        return outcome
    raise outcome


def _a_helper() -> Any:
    while True:
        try:
            helper = _idle.pop()
        except IndexError:
            break
        if helper.poll() is None:
            return helper
        _stop(helper)
    return subprocess.Popen(
        [sys.executable, "-P", "-c", _LAUNCH, str(Path(__file__).parents[1])],
        stdin=subprocess.PIPE,
        stdout=subprocess.PIPE,
        env=os.environ | {"PYTHONPATH": os.pathsep.join(filter(None, map(str, sys.path)))},
        start_new_session=True,  # Ctrl-C is not meant for it. It ends when its input does.
    )


def _stop(helper: "subprocess.Popen[bytes]") -> None:
    helper.kill()
    helper.communicate()


@atexit.register
def _stop_all() -> None:
    while _idle:
        _stop(_idle.pop())


def serve() -> None:
    """The helper's loop."""
    while sys.stdin.buffer.peek(1):  # type: ignore[union-attr]
        request, outline = pickle.load(sys.stdin.buffer)
        sys.stdout.buffer.write(pickle.dumps(_in_a_fork(request, _tokenizer(outline))))
        sys.stdout.buffer.flush()


@lru_cache(4)
def _tokenizer(outline: Outline) -> Any:
    from llguidance import LLTokenizer

    tokens = [b""] * outline.size
    for token, text in (*outline.single_bytes, *outline.special):
        tokens[token] = text
    ids = {text[0]: token for token, text in outline.single_bytes}

    class Bytes(SimpleNamespace):
        def __call__(self, text: bytes) -> list[int]:
            return [ids[byte] for byte in text if byte in ids]

    described: Any = Bytes(
        tokens=tokens,
        special_token_ids=[token for token, _ in outline.special],
        eos_token_id=outline.end_token,
        bos_token_id=None,
        is_tokenizer_wrapper=True,
    )
    return LLTokenizer(described, slices=[])


def _in_a_fork(request: GrammarRequest, tokenizer: Any) -> Survivor | BaseException:
    reading, writing = os.pipe()
    if not (child := os.fork()):
        try:
            _limit_this_process()
            with ThreadPoolExecutor(1) as thread, open(writing, "wb") as pipe:
                trial = thread.submit(_trial, request, tokenizer)
                pipe.write(pickle.dumps(trial.exception() or trial.result()))
            os._exit(0)
        finally:
            os._exit(1)
    os.close(writing)
    with open(reading, "rb") as pipe:
        message = pipe.read()
    _, status = os.waitpid(child, 0)
    if status:  # Rust aborts when it cannot allocate.
        return InputError(_DEATHS.get(-os.waitstatus_to_exitcode(status), _TOO_LARGE))
    outcome: Survivor | BaseException = pickle.loads(message)
    return outcome


def _limit_this_process() -> None:
    """A new thread gets half of the stack that the engine's threads have."""
    os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stderr.fileno())
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    _, hard = resource.getrlimit(resource.RLIMIT_DATA)
    if sys.platform == "linux" and (hard == resource.RLIM_INFINITY or hard > MAX_BYTES):
        resource.setrlimit(resource.RLIMIT_DATA, (MAX_BYTES, hard))
    stack, _ = resource.getrlimit(resource.RLIMIT_STACK)
    threading.stack_size((_LEAST_STACK_BYTES if stack == resource.RLIM_INFINITY else stack) // 2)
    signal.setitimer(signal.ITIMER_PROF, MAX_SECONDS)


def _trial(request: GrammarRequest, tokenizer: Any) -> Survivor:
    before = _peak_bytes()
    compiled = partial(_compiled, tokenizer)
    try:
        try:
            grammar, matcher = compiled(request)
        except InputError:
            if not has_loose_tools(request):
                raise
            grammar, matcher = compiled(enforceable(request, compiled))
    except RecursionError:
        raise InputError(_TOO_DEEP) from None
    except MemoryError:
        raise InputError(_TOO_LARGE) from None
    matcher.compute_bitmask()
    copies = [matcher.deep_copy() for _ in range(_COPIES)]
    _walk(copies[0])
    return Survivor(grammar, _peak_bytes() - before)


def _compiled(tokenizer: Any, request: GrammarRequest) -> tuple[str, Any]:
    grammar = grammar_of(request)
    matcher = new_matcher(tokenizer, grammar, request)
    if matcher.is_error():
        raise InputError(failure_of(matcher))
    return grammar, matcher


def _walk(matcher: Any) -> None:
    """Some of a grammar is compiled only as it is used. To meet llguidance's limits is no fault."""
    rng = random.Random(0)
    for _ in range(_STEPS):
        allowed = int.from_bytes(matcher.compute_bitmask(), "little")
        if matcher.is_stopped() or not allowed:
            return
        skipped = rng.randrange(min(allowed.bit_length(), 256))
        later = allowed >> skipped
        matcher.consume_token(skipped + (later & -later).bit_length() - 1)


def _peak_bytes() -> int:
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * _RSS_UNIT
