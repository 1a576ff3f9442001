"""The threads that read requests and write answers, so that the event loop never does.

Large work takes turns in one thread. It then holds up only other large work, and leaves the GIL
to the engine and the event loop most of the time.
"""

import asyncio
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any, TypeVar

T = TypeVar("T")
_THREADS = 8


class Lanes:
    def __init__(self, name: str, large_from: int) -> None:
        self._large_from = large_from
        self._small = ThreadPoolExecutor(_THREADS, name)
        self._large = ThreadPoolExecutor(1, f"large {name}")
        self.unfinished: set[Future[Any]] = set()  # Python's own exit would wait for these.

    async def run(self, size: int, work: Callable[[], T]) -> T:
        lane = self._large if size >= self._large_from else self._small
        future = lane.submit(work)
        self.unfinished.add(future)
        future.add_done_callback(self.unfinished.discard)
        return await asyncio.wrap_future(future)


READERS = Lanes("reader", large_from=1 << 20)  # By the bytes of a body.
WRITERS = Lanes("writer", large_from=1 << 16)  # By the tokens and log-probabilities of an answer.
