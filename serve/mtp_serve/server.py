"""The process: it binds its port, warms up, serves, and drains when told to stop."""

import asyncio
import gc
import logging
import math
import os
import signal
import socket
import sys
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from types import FrameType
from typing import Any

import uvicorn
from uvicorn.protocols.http.auto import AutoHTTPProtocol

from mtp_serve import limits
from mtp_serve.app import build_app
from mtp_serve.errors import log
from mtp_serve.jobs import RequestReader
from mtp_serve.lanes import READERS, WRITERS
from mtp_serve.metrics import Metrics
from mtp_serve.worker import Worker

_GRACE_SECONDS = 5  # After the shutdown timeout, for sending the last errors.
_TICKS_BETWEEN_LINES = 300  # Uvicorn ticks ten times a second.
# A step needs the GIL dozens of times, and by default waits 5 ms for it each time that a reader or
# a writer is busy.
_SWITCH_SECONDS = 2e-4


@dataclass(frozen=True)
class Settings:
    keys: Sequence[str]
    queue_limit: int
    shutdown_timeout: float
    access_log: bool
    origins: Sequence[str] = ()  # Those of the web pages that may call the server.
    weights_folder: Path | None = None  # With this, it has the routes for a trainer.


def bind(host: str, port: int) -> socket.socket:
    """Return a socket that is bound to the address, but is not listening yet."""
    try:
        addresses = socket.getaddrinfo(host, port, type=socket.SOCK_STREAM)
        family, kind, protocol, _, address = addresses[0]
        # With the protocol named, asyncio turns off Nagle's delay for each connection.
        listener = socket.socket(family, kind, protocol)
        listener.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
        listener.bind(address)
    except (OSError, UnicodeError) as error:
        raise OSError(f"cannot listen on {host} port {port}: {error}") from None
    return listener


_Protocol: Any = AutoHTTPProtocol


class _Connection(_Protocol):
    """Drops a client that has stopped reading. Uvicorn would hold its answer for ever."""

    _watch: asyncio.TimerHandle | None = None

    def pause_writing(self) -> None:
        super().pause_writing()
        self._check_progress(math.inf)

    def resume_writing(self) -> None:
        super().resume_writing()
        if self._watch:
            self._watch.cancel()

    def _check_progress(self, before: float) -> None:
        unsent = self.transport.get_write_buffer_size()
        if unsent >= before:
            self.transport.abort()
        elif unsent:
            loop = asyncio.get_running_loop()
            self._watch = loop.call_later(limits.MAX_STALL_SECONDS, self._check_progress, unsent)


class Server(uvicorn.Server):
    """Uvicorn's server, which also starts and stops the engine's thread."""

    def __init__(self, reader: RequestReader, settings: Settings) -> None:
        reader.llm.get_default_sampling_params()  # A bad generation config is no client's fault.
        metrics = Metrics(reader.names[0], reader.llm.stats())
        self.worker = Worker(reader.llm, metrics, settings.queue_limit)
        self._settings = settings
        super().__init__(
            uvicorn.Config(
                build_app(
                    reader,
                    self.worker,
                    metrics,
                    settings.keys,
                    settings.origins,
                    settings.weights_folder,
                ),
                http=_Connection,
                lifespan="off",
                ws="none",
                log_config=None,
                access_log=settings.access_log,
                timeout_keep_alive=75,  # Longer than clients keep theirs, so they close first.
                timeout_graceful_shutdown=int(settings.shutdown_timeout) + _GRACE_SECONDS,
            )
        )
        self._warm = False

    async def startup(self, sockets: list[socket.socket] | None = None) -> None:
        await super().startup(sockets)
        host, port, *_ = self.servers[0].sockets[0].getsockname()
        url = f"http://[{host}]:{port}" if ":" in host else f"http://{host}:{port}"
        log.info("Warming up at %s; the first start has to compile", url)

        def ready() -> None:
            self._warm = True
            log.info("Ready at %s", url)

        self.worker.start(ready)

    async def on_tick(self, counter: int) -> bool:
        """Exit if the warm-up failed. After a later failure, stay up so that `/health` says why."""
        if counter and not counter % _TICKS_BETWEEN_LINES and not self._warm:
            log.info("Still warming up, after %d seconds", counter // 10)
        return await super().on_tick(counter) or (self.worker.failed and not self._warm)

    def handle_exit(self, sig: int, frame: FrameType | None) -> None:
        """If all else hangs, the system's alarm ends the process. It does not need the GIL."""
        if not self.should_exit:
            signal.alarm(int(self._settings.shutdown_timeout) + 2 * _GRACE_SECONDS)
        super().handle_exit(sig, frame)

    async def shutdown(self, sockets: list[socket.socket] | None = None) -> None:
        reason = "the server is shutting down"
        asyncio.get_running_loop().call_later(
            self._settings.shutdown_timeout, self.worker.stop, reason
        )
        await super().shutdown(sockets)
        self.worker.stop(reason)


def serve(reader: RequestReader, settings: Settings, listener: socket.socket) -> int:
    """Serve until SIGTERM or SIGINT, and return the exit code."""
    handler = logging.StreamHandler()
    handler.setFormatter(logging.Formatter("%(asctime)s %(levelname)s %(message)s"))
    for logger in (log, logging.getLogger("uvicorn")):
        logger.addHandler(handler)
        logger.setLevel(logging.INFO)
        logger.propagate = False
    server = Server(reader, settings)
    for number in (signal.SIGINT, signal.SIGTERM):  # Uvicorn raises it again once it has drained.
        signal.signal(number, server.handle_exit)
    sys.setswitchinterval(_SWITCH_SECONDS)
    gc.freeze()  # A collection stops every thread, and need not go through what has been loaded.
    server.run([listener])
    code = 1 if server.worker.failed else 0
    # Python's own exit can crash while a thread is inside XLA, and waits for readers and writers.
    if not server.worker.ended(1) or READERS.unfinished or WRITERS.unfinished:
        os._exit(code)
    return code
