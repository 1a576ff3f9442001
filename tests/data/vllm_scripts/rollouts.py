from vllm import LLM, SamplingParams

llm = LLM("Qwen/Qwen3.5-0.8B", enable_sleep_mode=True, distributed_executor_backend="mp", seed=1)
for _ in range(2):
    (group,) = llm.generate(
        "def ", SamplingParams(n=2, max_tokens=8, logprobs=0), lora_request=None
    )
    print([sample.cumulative_logprob for sample in group.outputs])
    llm.reset_prefix_cache()
    llm.sleep(level=1)
    llm.wake_up(tags=["weights"])
    llm.wake_up(tags=["kv_cache"])
