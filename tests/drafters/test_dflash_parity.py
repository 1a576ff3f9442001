"""Our DFlash against its authors' package, which `scripts/test.sh` installs."""

import numpy as np
import pytest

from mtp_jax import LLM, SamplingParams
from testkit import ROOT
from testkit.dflash_models import MIXED, SLIDING, random_values, settings
from testkit.rig import job

pytestmark = [pytest.mark.slow, pytest.mark.usefixtures("padded")]
CHECKPOINTS = ROOT / "checkpoints"
ALL_SLIDING = SLIDING | {"layer_types": ["sliding_attention"] * 2}
SCALED = {"output_multiplier": 0.7, "final_logit_softcapping": 5.0, "input_embedding_scale": 2.0}
CASES = {
    "DFlash, causal sliding and full": settings("dflash", 4, (0, 2), 16, **MIXED),
    "DFlash 2, sliding and not causal": settings(
        "dflash2", 4, (3, 1), is_causal=False, **ALL_SLIDING
    ),
    "DFlash 2, full and causal": settings("dflash2", 4, (0, 2), is_causal=True, **SCALED),
}


def their_class(architecture):
    from dflash import model

    return getattr(model, architecture)


def their_drafts(drafter, target, tokens, k):
    """Return the logits along the greedy drafts after `tokens`. The selector's are its scores."""
    import torch
    from dflash import extract_context_feature

    with torch.inference_mode():
        states = target(torch.tensor([tokens[:-1]]), output_hidden_states=True).hidden_states
        block = torch.tensor([[tokens[-1], *[drafter.mask_token_id] * k]])
        scale = getattr(drafter.config, "input_embedding_scale", 1.0)
        hidden = drafter(
            position_ids=torch.arange(len(tokens) + k)[None],
            noise_embedding=target.get_input_embeddings()(block) * scale,
            target_hidden=extract_context_feature(states, drafter.target_layer_ids),
        )[:, 1:]
        logits = drafter.compute_logits(hidden, target.lm_head)[0]
        if not hasattr(drafter, "propose"):
            return logits.numpy()
        # At a temperature of 1 it reports its softmax, and one position at a time stays greedy.
        scores = np.full(logits.shape, -np.inf)
        path = drafter.propose(hidden, block[:, 0], target.lm_head, 0.0)[0][0].tolist()
        for at, before in enumerate([tokens[-1], *path[:-1]]):
            position = hidden[:, at : at + 1]
            _, ids, probs = drafter.propose(position, torch.tensor([before]), target.lm_head, 1.0)
            scores[at, ids.ravel()] = probs.ravel().log()
        assert scores.argmax(1).tolist() == path
        return scores


def compare(llm, drafter, folder, prompt, k):
    import torch
    from transformers import AutoModelForCausalLM

    target = AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32)
    ours = llm.draft_logits(prompt, k)
    theirs = their_drafts(drafter, target, prompt, k)
    if hasattr(drafter, "propose"):
        ours -= np.logaddexp.reduce(ours, axis=1, keepdims=True)
    listed = theirs > -np.inf
    print("largest difference:", np.abs(ours[listed] - theirs[listed]).max())
    np.testing.assert_allclose(ours, theirs, atol=1e-3, rtol=0)

    params = SamplingParams(temperature=0, max_tokens=14, ignore_eos=True, trace=True)
    (out,) = llm.generate({"prompt_token_ids": prompt}, params)[0].outputs
    assert out.steps
    for step in out.steps:
        tokens = prompt + out.token_ids[: step.position]
        assert step.drafts == their_drafts(drafter, target, tokens, k).argmax(1).tolist()
    return out


@pytest.mark.parametrize("case", CASES)
def test_logits_and_greedy_drafts_equal_the_authors(checkpoint, tmp_path, case):
    """The prompt is over twice the window, and the answer crosses the end of a page."""
    import torch
    from transformers import Qwen3Config

    published = CASES[case]
    kind = their_class(published["architectures"][0])
    drafter = kind(Qwen3Config(**published))
    rng = np.random.default_rng(0)
    for name, tensor in drafter.named_parameters():
        tensor.data = torch.tensor(random_values(name, tensor.shape, rng), dtype=torch.float32)
    drafter.save_pretrained(tmp_path)
    k = drafter.block_size - 1
    config = {"method": "dflash", "model": tmp_path, "num_speculative_tokens": k}
    folder = checkpoint("qwen3_5_moe")
    sizes = {"max_model_len": 512, "max_num_seqs": 1, "max_num_batched_tokens": 64}
    llm = LLM(folder, dtype="float32", speculative_config=config, **sizes)
    compare(llm, drafter.eval(), folder, job(185).prompt, k)


def test_the_authors_load_the_demos_drafter_and_draft_the_same():
    import torch

    drafter, report = their_class("DFlash2DraftModel").from_pretrained(
        CHECKPOINTS / "demo_dflash", dtype=torch.float32, output_loading_info=True
    )
    assert not any(report.values())
    config = {"method": "dflash", "num_speculative_tokens": 7}
    llm = LLM(dtype="float32", speculative_config=config, max_model_len=512, max_num_seqs=1)
    prompt = llm.chat_prompt([{"role": "user", "content": "Close the file."}])["prompt_token_ids"]
    out = compare(llm, drafter, CHECKPOINTS / "demo", prompt, 7)
    assert any(step.accepted for step in out.steps)
