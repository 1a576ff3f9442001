"""`mtp-jax serve`: its flags, and the process that it makes."""

import ast
import shlex
import subprocess
import sys
from pathlib import Path

import pytest

import mtp_jax
import mtp_serve
from mtp_jax.llm import engine_of
from mtp_serve import schema, server


@pytest.fixture
def started(run, monkeypatch):
    """What a command line would serve, and how."""

    def call(line):
        seen = []

        def serve(reader, settings, listener):
            seen.extend([reader, settings, listener.getsockname()[0]])
            return 0

        monkeypatch.setattr(server, "serve", serve)
        assert run("serve", *shlex.split(line), "--port", 0) == (0, "", "")
        return seen

    return call


def test_with_no_flags_it_serves_the_demo_on_loopback_with_the_cache_on(started):
    reader, _, host = started("")
    assert (reader.names, host) == (["demo"], "127.0.0.1")
    assert reader.llm.stats().snapshots


def test_a_seed_gives_requests_the_seeds_that_it_would_in_python(started, rig, padded):
    reader, _, _ = started(f"{shlex.join(map(str, rig.flags))} --seed 5")
    job = reader.completion(schema.Completion(prompt=["a", "b"], max_tokens=1))
    prompts, params = map(list, zip(*job, strict=True))
    in_python = mtp_jax.LLM(rig.folder, dtype="float32", seed=5, **rig.sizes)
    ours = reader.llm.generate(prompts, params)
    theirs = in_python.generate(prompts, mtp_jax.SamplingParams(max_tokens=1))
    assert [x.outputs[0].seed for x in ours] == [x.outputs[0].seed for x in theirs]


def test_a_pasted_vllm_command_line_starts(started, checkpoint):
    reader, settings, _ = started(
        f"""{checkpoint("qwen3_next")} -tp 2 --max_model_len=2K --max-num-seqs 4
        --speculative-config '{{"method":"qwen3_next_mtp","num_speculative_tokens":3}}'
        --max-num-batched-tokens 128 --gpu-memory-utilization 0.95 --no-enable-prefix-caching
        --served-model-name one two --api-key my_key --enable-chunked-prefill --trust-remote-code
        --reasoning-parser qwen3 --enable-auto-tool-choice --tool-call-parser=qwen3_coder
        --language-model-only --seed 0 --logprobs-mode processed_logprobs
        --default-chat-template-kwargs '{{"enable_thinking": true}}'
        --allowed-origins '["http://localhost:3000"]' --reasoning-effort-map '{{"high": "low"}}'"""
    )
    engine = engine_of(reader.llm)
    assert (reader.names, settings.keys) == (["one", "two"], ["my_key"])
    assert (engine.k, engine.setup.mesh.size, reader.llm.max_model_len) == (3, 2, 2048)
    assert (reader.llm.stats().free_slots, reader.llm.stats().snapshots) == (4, 0)
    assert reader.template_defaults == {"enable_thinking": True}
    assert (settings.origins, reader.effort_map) == (["http://localhost:3000"], {"high": "low"})


def test_a_model_named_last_is_not_taken_for_another_key(started, checkpoint):
    reader, settings, _ = started(f"--max-model-len auto --api-key key {checkpoint('qwen3_5')}")
    assert (reader.names, settings.keys) == ([str(checkpoint("qwen3_5"))], ["key"])


@pytest.mark.parametrize(
    ("line", "cause"),
    [
        ("one --model two", "named twice"),
        ("--tool-call-parser llama3_json", "hermes"),
        ("--kv-cache-dtype int8", "kv_cache_dtype"),
        ("--enable-lora", "--enable-lora"),
        ("--max-model-len lots", "32K"),
        ("--api-key ''", "empty"),
        ("--allowed-origins '[\"http://localhost:3000/\"]'", "JSON list"),
        ("--allowed-origins http://localhost:3000", "JSON list"),
        ("--reasoning-effort-map '{\"high\": 1}'", "name of another"),
        ("--default-chat-template-kwargs []", "JSON object"),
        ("/no/such/folder --port 0", "not a folder"),
    ],
)
def test_a_mistake_is_one_line(run, line, cause):
    code, out, err = run("serve", *shlex.split(line))
    assert (code, out, len(err.splitlines())) == (2, "", 1)
    assert cause in err


def test_a_port_in_use_is_reported_before_the_model_is_read(run):
    with server.bind("127.0.0.1", 0) as taken:
        taken.listen()
        code, _, err = run("serve", "/no/such/folder", "--port", taken.getsockname()[1])
    assert (code, "cannot listen" in err) == (2, True)


def test_the_server_uses_only_public_names_and_the_library_never_imports_it():
    for file in Path(mtp_serve.__file__).parent.rglob("*.py"):
        for node in ast.walk(ast.parse(file.read_text())):
            if isinstance(node, ast.ImportFrom) and node.module.startswith("mtp_jax"):
                assert node.module == "mtp_jax"
                assert {x.name for x in node.names} <= {*mtp_jax.__all__, "__version__"}
    code = "import sys, mtp_jax.cli.main; sys.exit('fastapi' in sys.modules)"
    assert subprocess.run([sys.executable, "-c", code]).returncode == 0
