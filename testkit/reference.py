"""transformers in float32, as an independent implementation of the target model and MTP head."""

import numpy as np
import pytest

torch = pytest.importorskip("torch")
transformers = pytest.importorskip("transformers")


class Reference:
    def __init__(self, folder, with_head=True):
        from transformers.modeling_layers import MtpModel

        self.model, report = transformers.AutoModelForCausalLM.from_pretrained(
            folder, dtype=torch.float32, output_loading_info=True
        )
        assert not report["missing_keys"]
        if not with_head:
            return
        # The published configs do not ask transformers for the head.
        self.model.config.num_mtp_layers = 1
        self.model.config.mtp_layer_types = ["full_attention"]
        self.model._keys_to_ignore_on_load_unexpected = ["^mtp.*"]  # It finds the head by these.
        self.head = MtpModel.from_pretrained(self.model)

    @torch.inference_mode()
    def logits(self, tokens):
        return self.model(torch.tensor([tokens])).logits[0].numpy()

    def logprobs(self, tokens):
        return torch.tensor(self.logits(tokens)).log_softmax(-1).numpy()

    @torch.inference_mode()
    def draft_logits(self, tokens, depth):
        """The greedy chain, recomputed from the start at each depth, with no cache."""
        previous = self.model.get_decoder()(torch.tensor([tokens[:-1]])).last_hidden_state
        following = tokens[1:]
        chain = []
        for _ in range(depth):
            positions = torch.arange(1, len(following) + 1)[None]
            out = self.head.forward_layer(
                0, previous, positions, None, input_ids=torch.tensor([following])
            )
            chain.append(self.head.shared_head(out[0, -1]).numpy())
            following = [*following, int(chain[-1].argmax())]
            previous = torch.cat([previous, out[:, -1:]], dim=1)
        return np.stack(chain)
