from pydantic import BaseModel
from vllm import LLM, SamplingParams, StructuredOutputsParams


class Review(BaseModel):
    approved: bool


llm = LLM(
    "Qwen/Qwen3.5-0.8B",
    speculative_config={"method": "qwen3_next_mtp", "num_speculative_tokens": 2},
)
form = StructuredOutputsParams(json=Review.model_json_schema())
(output,) = llm.generate("Review:", SamplingParams(structured_outputs=form, max_tokens=200))
print(Review.model_validate_json(output.outputs[0].text))
