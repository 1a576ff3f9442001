"""What was written for vLLM, in Python or on its command line, runs or names what cannot."""

import shlex

import pytest

import mtp_serve
from mtp_jax import LLM, InputError, SamplingParams
from mtp_jax.checkpoint.folder import read_config
from mtp_jax.cli.vllm_flags import from_vllm
from mtp_jax.engine.options import Options
from testkit import DATA, PUBLISHED, ROOT
from testkit.rig import Rig, compilations, job, outcome
from testkit.serving import HELLO
from testkit.tiny import CONFIGS, random_tensors

SCRIPTS = sorted((DATA / "vllm_scripts").glob("*.py"))
DEMO = ROOT / "checkpoints" / "demo"


@pytest.mark.slow
@pytest.mark.xdist_group("docs")
@pytest.mark.parametrize("script", SCRIPTS, ids=lambda script: script.stem)
def test_a_script_runs_with_only_its_import_and_model_changed(script, capsys):
    code = script.read_text().replace("from vllm ", "from mtp_jax ")
    exec(code.replace("Qwen/Qwen3.5-0.8B", str(DEMO)), {})
    assert capsys.readouterr().out.strip()


@pytest.mark.parametrize(
    "option",
    [
        {"enable_lora": True},
        {"pipeline_parallel_size": 2},
        {"cpu_offload_gb": 4},
        {"tokenizer": "other/tokenizer"},
        {"generation_config": "vllm"},
        {"quantization": "fp8"},
        {"chat_template": "no_such_file.jinja"},
        {"seed": 1.5},
        {"max_lora_rank": 16},
        {"kv_transfer_config": {"kv_role": "kv_both"}},
        {"spec_tokens": 2},
    ],
    ids=str,
)
def test_an_option_that_cannot_be_honoured_is_refused_by_name(option):
    with pytest.raises(InputError, match=next(iter(option))):
        LLM(**option)


def test_a_typing_mistake_and_a_methods_argument_are_refused_by_name(rig):
    with pytest.raises(InputError, match="max_num_seq is not supported; did you mean max_num_seqs"):
        LLM(max_num_seq=2)
    with pytest.raises(InputError, match="priority"):
        rig.llm.generate("a", priority=[1])
    with pytest.raises(InputError, match="tokenization_kwargs"):
        rig.llm.chat([{"role": "user", "content": "a"}], tokenization_kwargs={"truncation": True})
    assert rig.llm.generate([], lora_request=None, priority=None) == []


def test_the_engines_seed_repeats_a_script_and_not_a_request(rig, padded):
    def seeds(seed):
        llm = LLM(rig.folder, dtype="float32", seed=seed, **rig.sizes)
        given = [SamplingParams(max_tokens=1, seed=one) for one in (None, 7, None)]
        return [result.outputs[0].seed for result in llm.generate(["a"] * 3, given)]

    first, own, third = seeds(0)
    assert ([first, own, third], own) == (seeds(0), 7)
    assert len({first, third, seeds(1)[0]}) == 3


def test_a_chat_template_of_the_users(rig, tmp_path):
    (tmp_path / "a.jinja").write_text("{{ messages[0].content }}!", encoding="utf-16")
    llm = LLM(rig.folder, chat_template=tmp_path / "a.jinja", **rig.sizes)
    assert llm.chat_prompt(HELLO)["prompt"] == "Hello!"
    assert llm.chat_prompt(HELLO, chat_template="{{ messages | length }}")["prompt"] == "1"


def test_qwens_template_continues_a_final_message(rig):
    begun = [*HELLO, {"role": "assistant", "content": "Well, "}]
    prompt = rig.llm.chat_prompt(begun, add_generation_prompt=False, continue_final_message=True)
    assert prompt["prompt"].endswith("assistant\n<think>\n\n</think>\n\nWell,")


@pytest.mark.usefixtures("padded", "rigs")
@pytest.mark.parametrize("level", [0, 1, 2])
def test_an_engine_wakes_up_as_it_was(checkpoint, level):
    rig = Rig(checkpoint("qwen3_next"), dtype="float32")
    rig.reset(k=2, blocks=8)
    llm = rig.llm
    one = job(70, trace=True)
    (before,) = llm.generate(one.ids, one.params)
    llm.sleep(level)
    assert bool(rig.runner.weights) == (level == 0)
    for refused in lambda: llm.generate("a"), lambda: llm.add_request("a", "a"):
        with pytest.raises(RuntimeError, match="wake_up"):
            refused()
    assert llm.wake_up(["weights"]) == (level == 0)
    if level == 2:
        llm.wake_up()
        with pytest.raises(RuntimeError, match="update_weights"):
            llm.generate("a")
        tensors = random_tensors(CONFIGS["qwen3_next"])
        llm.update_weights({name: x for name, x in tensors.items() if not name.startswith("mtp.")})
    assert llm.wake_up(["kv_cache"])
    with compilations() as events:
        (after,) = llm.generate(one.ids, one.params)
    assert (outcome(after), after.outputs, events) == (outcome(before), before.outputs, [])


@pytest.mark.usefixtures("padded", "rigs")
def test_torch_tensors_update_the_weights(checkpoint):
    torch = pytest.importorskip("torch")
    rig = Rig(checkpoint("qwen3_next"), dtype="float32")
    tensors = random_tensors(CONFIGS["qwen3_next"])
    name = "model.layers.1.self_attn.o_proj.weight"
    new = tensors[name][::-1].copy()
    rig.llm.update_weights({name: new})
    expected = rig.llm.logits([1, 2])
    rig.llm.update_weights({name: tensors[name]})
    transposed = torch.tensor(new.T.astype("f4"), dtype=torch.bfloat16, requires_grad=True)
    rig.llm.update_weights([(name, transposed.T)])
    assert (rig.llm.logits([1, 2]) == expected).all()


QWEN = "--port 8000 --tensor-parallel-size 8 --max-model-len 262144 --reasoning-parser qwen3"
MTP = """--speculative-config '{"method": "qwen3_next_mtp", "num_speculative_tokens": 2}'"""
TEXT_ONLY = "--enable-expert-parallel --language-model-only --enable-prefix-caching"
YARN = """--hf-overrides '{"text_config": {"rope_parameters": {"mrope_interleaved": true,
    "mrope_section": [11, 11, 10], "rope_type": "yarn", "rope_theta": 10000000, "factor": 4.0,
    "partial_rotary_factor": 0.25, "original_max_position_embeddings": 262144}}}'"""
# The flags in Qwen3.6's model card and in vLLM's recipes for Qwen3.5 and Qwen3-Next.
LINES = {
    QWEN: None,
    f"{QWEN} --enable-auto-tool-choice --tool-call-parser qwen3_coder": None,
    f"{QWEN} {MTP}": None,
    f"{QWEN} --language-model-only": None,
    f"{YARN} --max-model-len 1010000": None,
    """--media-io-kwargs '{"video": {"num_frames": -1}}' --mm-processor-kwargs '{}'""": None,
    f"-tp 2 {TEXT_ONLY} --max-cudagraph-capture-size 64": None,
    "--tensor-parallel-size 4 --served-model-name qwen3-next --tool-call-parser hermes": None,
    f"--tokenizer-mode auto --gpu-memory-utilization 0.8 {MTP} --no-enable-chunked-prefill": None,
    f"-dp 8 {TEXT_ONLY}": "-dp",
    "-dp 8 --mm-encoder-tp-mode data --mm-processor-cache-type shm": "-dp",
    "-dp 1 -ep -pp=1 --mm-encoder-tp-mode data --mm-processor-cache-type shm": None,
}


@pytest.mark.parametrize("line", LINES, ids=range(len(LINES)))
def test_a_published_command_line_is_taken_or_its_one_flag_is_named(run, monkeypatch, line):
    """The published config stands in for the model, and nothing is loaded."""
    given = []
    monkeypatch.setattr(mtp_serve, "run", lambda load, **_: given.append(load.keywords) or 0)
    code, _, err = run("serve", PUBLISHED / "Qwen3.5-0.8B", *shlex.split(line))
    if LINES[line]:
        assert (code, f" {LINES[line]} can only be" in err) == (2, True)
    else:
        assert (code, err) == (0, "")
        assert given[0].pop("seed") is None
        options = Options(**given[0])
        config = read_config(options.folder(weights=False), options.hf_overrides)
        assert config.context_length >= (options.max_model_len or 0)


def test_json_flags_may_be_given_key_by_key():
    line = "-sc.method mtp --speculative_config.num_speculative_tokens=2 -cc.mode 3 --hf-overrides"
    assert from_vllm(f"a.b {line}.c.d 1.5".split()) == [
        "a.b",
        '--speculative-config={"method": "mtp", "num_speculative_tokens": 2}',
        '--hf-overrides={"c": {"d": 1.5}}',
    ]
    for twice in "-sc.a 1 -sc.a 2", "-sc.a 1 -sc.a.b 2", "-sc {} -sc.a 1":
        with pytest.raises(InputError, match=r"twice|either"):
            from_vllm(twice.split())
