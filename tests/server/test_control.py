"""The routes with which a trainer pauses the server and gives it new weights."""

import shutil
from concurrent.futures import ThreadPoolExecutor

import pytest

from testkit.serving import COMPLETIONS, HELLO, Served, until
from testkit.tiny import CONFIGS, random_tensors, write_checkpoint

BODY = {"prompt": [1, 2, 3], "seed": 1, "max_tokens": 30, "ignore_eos": True}
BODY |= {"return_token_ids": True}
POSTS = "/pause", "/resume", "/sleep", "/wake_up", "/reset_prefix_cache", "/collective_rpc"


@pytest.fixture
def trained(speaker, tmp_path):
    shutil.copytree(speaker.folder, tmp_path / "root/old")
    with Served(speaker, keys=["k"], weights_folder=tmp_path / "root") as server:
        server.headers["authorization"] = "Bearer k"
        with ThreadPoolExecutor(3) as server.pool:
            try:
                yield server
            finally:  # Other tests share the engine.
                server.post("/pause")
                server.post("/wake_up")
                assert reload(server, "old").status_code == 200
                server.post("/resume")


def reload(server, path):
    call = {"method": "reload_weights", "kwargs": {"weights_path": str(path)}}
    return server.post("/collective_rpc", json=call)


def answer(server):
    (choice,) = server.ask(COMPLETIONS, **BODY)["choices"]
    return choice["token_ids"], choice["finish_reason"]


def paused_in_flight(server, mode, request=answer):
    """Pause while a request is between its first steps."""
    worker = server.server.worker
    with server.held() as permits:
        running = server.pool.submit(request, server)
        permits.release(2)
        until(lambda: server.metrics()["num_requests_running"] and not permits._value)
        pausing = server.pool.submit(server.post, f"/pause?mode={mode}")
        until(worker._inbox.qsize)
    assert pausing.result().json() == {"status": "paused"}
    return running


def test_they_exist_only_behind_the_flag(served):
    assert {served.post(path).status_code for path in POSTS} == {404}


def test_they_need_the_key(trained, run, tmp_path):
    wrong = {"authorization": "Bearer other"}
    assert {trained.post(path, headers=wrong).status_code for path in POSTS} == {401}
    assert trained.get("/is_paused").json() == {"is_paused": False}
    code, _, errors = run("serve", "--weights-folder", tmp_path)
    assert code
    assert "needs --api-key" in errors


def test_each_mode_of_pausing(trained):
    whole = answer(trained)
    tokens, reason = paused_in_flight(trained, "abort").result()
    assert (tokens, reason) == (whole[0][: len(tokens)], "abort")
    assert 0 < len(tokens) < 30
    trained.post("/resume")
    assert paused_in_flight(trained, "wait").result() == whole
    trained.post("/resume")
    kept = paused_in_flight(trained, "keep")
    assert reload(trained, "old").status_code == 409
    assert trained.post("/reset_prefix_cache").json() == {"success": False}
    assert not kept.done()
    trained.post("/resume")
    assert kept.result() == whole
    assert trained.post("/reset_prefix_cache").json() == {"success": True}


def test_an_api_with_no_word_for_it_does_not_call_an_aborted_answer_whole(trained):
    def message(server):
        return server.post("/v1/messages", json={"messages": HELLO, "max_tokens": 99, "seed": 0})

    assert paused_in_flight(trained, "abort", message).result().status_code == 503


def test_a_request_waits_through_a_deep_sleep_and_gets_the_new_weights(trained, tmp_path):
    config = CONFIGS["qwen3_next"]
    tensors = {name: -x if "o_proj" in name else x for name, x in random_tensors(config).items()}
    write_checkpoint(tmp_path / "root/new", config, tensors)
    old = answer(trained)
    assert trained.post("/sleep?level=2").status_code == 200
    waiting = trained.pool.submit(answer, trained)
    until(lambda: trained.server.worker._held)
    assert reload(trained, "new").status_code == 409
    trained.post("/wake_up?tags=weights&tags=kv_cache")
    assert trained.get("/is_sleeping").json() == {"is_sleeping": True}  # It has no weights.
    assert reload(trained, tmp_path / "root/new").json() == {"results": [None]}
    assert waiting.result() == answer(trained) != old
    assert reload(trained, "old").status_code == 200
    assert answer(trained) == old


def test_it_reads_only_below_its_folder(trained, tmp_path):
    root, outside = tmp_path / "root", tmp_path / "root-2"
    shutil.copytree(root / "old", outside)
    (root / "link").symlink_to(outside)
    (root / "links").mkdir()
    for file in outside.iterdir():
        (root / "links" / file.name).symlink_to(file)
    for path in (outside, "../root-2", "link", "links", "missing", "owner/name", "a\0", "~"):
        assert "below --weights-folder" in reload(trained, path).json()["error"]["message"]
    (root / "empty").mkdir()
    assert reload(trained, "empty").status_code == 400
    for path in ("/pause?mode=later", "/pause?mdoe=wait", "/sleep?level=3", "/wake_up?tags=x"):
        assert trained.post(path).status_code == 400
    assert trained.post("/collective_rpc", json={"method": "exec"}).status_code == 400
    assert answer(trained)[1] == "length"
