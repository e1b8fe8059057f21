"""vllm-ascend's worker, with a table of logits for each token in place of the model's layers."""

import json
from importlib import import_module
from pathlib import Path

import torch
from vllm.triton_utils import tl
from vllm_ascend.worker.worker import NPUWorker


class TableWorker(NPUWorker):
    def load_model(self, *args, **kwargs):
        super().load_model(*args, **kwargs)
        tables = json.loads(Path(self.model_config.model, "tables.json").read_bytes())
        runner, width = self.model_runner, self.model_config.get_hidden_size()
        _replace_with_table(runner.model, tables["target"], lambda _: width)
        tokens, streams = self.scheduler_config.max_num_batched_tokens, runner.model.config.hc_mult
        for_the_drafter = torch.zeros(tokens, streams * width, dtype=torch.bfloat16)
        runner.model.get_mtp_target_hidden_states = lambda: for_the_drafter
        if drafter := getattr(runner, "drafter", None) or getattr(runner, "speculator", None):
            _replace_with_table(
                drafter.model, tables["drafter"], lambda given: given["hidden_states"].shape[1]
            )

    def use_triton(self):
        """Makes the V1 runner's samplers launch the same Triton kernels as on an NPU."""
        for name in ("sampler", "rejection_sampler"):
            import_module(f"vllm_ascend.sample.{name}").HAS_TRITON = True
        import_module("vllm_ascend.ops.triton.reject_sample").get_element = tl.get_element
        import_module("vllm_ascend.ops.triton.triton_utils")._NUM_VECTORCORE = 1

    def seed_noise(self, seed):
        """Seeds torch and numpy. The V2 runner draws a seed from numpy if a request has none."""
        torch.manual_seed(seed)
        import_module("numpy").random.seed(seed)

    def undo(self, patch):
        from dsv4_patch.overlay.process import current_overlay

        current_overlay().undo(patch)


def _replace_with_table(model, rows, width_for):
    table = torch.tensor(rows)

    def forward(input_ids, **given):
        """Returns each token's id as its hidden state. bf16 holds these small ids exactly."""
        return input_ids.bfloat16().unsqueeze(1).repeat(1, width_for(given))

    model.forward = forward
    model.compute_logits = lambda hidden, *args, **kwargs: table[hidden[:, 0].long()]
