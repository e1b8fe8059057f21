"""The methods that a test can call in a real worker.

Pass `--worker-extension-cls dsv4_twin.probe.Probe`, and call them through /collective_rpc, which
passes only strings. Those here inspect the worker. The base classes record it and inject faults.
"""

import torch

from dsv4_twin.counting import Counting
from dsv4_twin.disturbances import Disturbances
from dsv4_twin.recorder import Recorder

_VOCABULARY_TENSORS = ("embed_tokens.weight", "head.weight")


class Probe(Recorder, Disturbances):
    def drafter_vocabulary(self):
        """Counts which of the target's embedding and head the drafter has a copy of."""
        runner = self.model_runner
        drafter = (getattr(runner, "drafter", None) or runner.speculator).model
        own = [p for name, p in drafter.named_parameters() if name.endswith(_VOCABULARY_TENSORS)]
        targets = (runner.model.model.embed_tokens.weight, runner.model.lm_head.weight)
        return {"same as the target's": sum(any(map(each.equal, own)) for each in targets)}

    def attention_classes(self):
        """Shows whether context parallelism is in effect. Some releases drop it with a warning."""
        impls = (getattr(each, "impl", None) for each in self.get_model().modules())
        return {"names": sorted({type(each).__name__ for each in impls if each})}

    def lowest_draft_slot(self):
        """The lowest cache slot that DSpark wrote to in its last step."""
        slots = self.model_runner.drafter._per_group_query_slot_mapping_buffers.values()
        return min(int(each.min()) for each in slots)

    def count_launches(self):
        """Starts counting the kernel launches and bytes of each of the target's forward passes.

        The bytes leave out caches and weights.
        """
        runner, model = self.model_runner, self.model_runner.model
        layers = self.vllm_config.compilation_config.static_forward_context.values()
        caches = [getattr(layer, name, ()) for layer in layers for name in ("kv_cache", "kv_state")]
        kept, forward = (
            [*torch.utils._pytree.tree_leaves(caches), *model.parameters()],
            model.forward,
        )

        def counted(*args, **kwargs):
            with Counting(kept) as counting:
                self._counts.append({"launches": counting.launches, "bytes": counting.bytes})
                return forward(*args, **kwargs)

        runner.model.forward, self._counts = counted, []

    def launches(self):
        return {"steps": [{what: dict(each[what]) for what in each} for each in self._counts]}
