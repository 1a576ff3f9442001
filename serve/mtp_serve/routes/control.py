"""vLLM's routes for a trainer: pause, sleep, and load new weights. They affect every client."""

from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import Annotated, Any, Literal

from fastapi import FastAPI, Query, Request, Response
from pydantic import BaseModel, ConfigDict

from mtp_jax import LLM, CheckpointError
from mtp_serve.bodies import parse_body
from mtp_serve.errors import ApiError
from mtp_serve.jobs import as_bad_request
from mtp_serve.lanes import READERS
from mtp_serve.sending import JsonResponse
from mtp_serve.worker import PauseMode, Worker


class _Strict(BaseModel):
    model_config = ConfigDict(extra="forbid")


class Pause(_Strict):
    mode: PauseMode = "abort"
    wait_for_inflight_requests: bool = False  # The older way to say "wait".
    clear_cache: bool = True


class Sleep(_Strict):
    level: Literal["0", "1", "2"] = "1"
    mode: PauseMode = "abort"


class WakeUp(_Strict):
    tags: list[Literal["weights", "kv_cache", "scheduling"]] = []


class NewWeights(_Strict):
    weights_path: str
    is_checkpoint_format: Literal[True] = True


class RemoteCall(_Strict):
    method: Literal["reload_weights"]
    kwargs: NewWeights
    args: tuple[()] = ()
    timeout: None = None


def add_control_routes(app: FastAPI, llm: LLM, worker: Worker, weights_folder: Path) -> None:
    async def when_idle(action: Callable[[], Any]) -> None:
        """An answer that ran across a change of weights would be that of neither model."""

        def checked() -> None:
            if llm.has_unfinished_requests():
                raise ApiError(409, "requests are unfinished; pause with the mode abort or wait")
            try:
                with as_bad_request():
                    action()
            except CheckpointError as error:
                raise ApiError(400, str(error)) from None
            except RuntimeError as error:
                if not llm.is_sleeping():
                    raise
                raise ApiError(409, str(error)) from None

        await worker.call(checked)

    @app.post("/pause")
    async def pause(asked: Annotated[Pause, Query()]) -> Response:
        mode = "wait" if asked.wait_for_inflight_requests else asked.mode
        await worker.pause(mode)
        if asked.clear_cache and mode != "keep":
            await when_idle(llm.reset_prefix_cache)
        return JsonResponse({"status": "paused"})

    @app.post("/resume")
    async def resume() -> Response:
        await worker.resume()
        return JsonResponse({"status": "resumed"})

    @app.get("/is_paused")
    async def is_paused() -> Response:
        return JsonResponse({"is_paused": worker.is_paused})

    @app.post("/sleep")
    async def sleep(asked: Annotated[Sleep, Query()]) -> Response:
        await worker.pause(asked.mode)
        await when_idle(lambda: llm.sleep(int(asked.level)))
        return Response()

    @app.post("/wake_up")
    async def wake_up(asked: Annotated[WakeUp, Query()]) -> Response:
        if await worker.call(lambda: llm.wake_up(asked.tags or None)):
            await worker.resume()
        return Response()

    @app.get("/is_sleeping")
    async def is_sleeping() -> Response:
        return JsonResponse({"is_sleeping": llm.is_sleeping()})

    @app.post("/reset_prefix_cache")
    async def reset_prefix_cache() -> Response:
        def reset() -> bool:
            if is_idle := not llm.has_unfinished_requests():
                llm.reset_prefix_cache()
            return is_idle

        return JsonResponse({"success": await worker.call(reset)})

    @app.post("/collective_rpc")
    async def collective_rpc(request: Request) -> Response:
        raw, kind = await request.body(), request.headers.get("content-type", "")
        call = await READERS.run(len(raw), lambda: parse_body(RemoteCall, raw, kind))
        await when_idle(
            lambda: llm.update_weights(_below(weights_folder, call.kwargs.weights_path))
        )
        return JsonResponse({"results": [None]})


def _below(root: Path, given: str) -> Path:
    """The checkpoint's folder, if it and everything in it lie below `root` with links followed.

    The error is the same whatever lies outside, so that a client learns nothing of other files.
    """
    root = root.resolve()
    with suppress(OSError, RuntimeError, ValueError):
        folder = (root / given).resolve(strict=True)
        if folder.is_relative_to(root) and folder.is_dir():
            links = (path.resolve() for path in folder.rglob("*") if path.is_symlink())
            if all(target.is_relative_to(root) and target.is_file() for target in links):
                return folder
    cause = "weights_path must be a folder below --weights-folder, whose links lead to files there"
    raise ApiError(400, cause, "weights_path")
