"""Stops a V4 server that would not run the model that the other patches edit.

vllm has a V4 model of its own, and a build or a plugin can register another.
"""

from dsv4_patch.overlay import Moment, Patch
from dsv4_patch.patches._adapters.runner import Worker
from dsv4_patch.patches._launch_rules import enforce_launch_rules
from dsv4_patch.patches._seams import MODEL
from dsv4_patch.patches._servers import runs_v4

patch = Patch(
    "model-check",
    symptom="a build whose V4 model is unknown runs it without the model's patches.",
    releases={"vllm-ascend": ">=0.13.0rc3"},
    upstream="none; it is part of the overlay",
    delete_when="never",
    affects=runs_v4,
)
# The checks of the loaded model run only in this worker.
patch.uses("vllm_ascend.worker.worker:NPUWorker")
enforce_launch_rules(patch)


@patch.checks_effect(Moment.MODEL_LOADED)
def check_the_loaded_model(worker: Worker) -> str | None:
    model = worker.model_runner.get_model()
    # A multimodal model holds the language model as one of its modules.
    modules = {each.__module__ for module in model.modules() for each in type(module).__mro__}
    if any(f"{each}.".startswith(f"{MODEL}.") for each in modules):
        return None
    return (
        f"the model is {type(model).__module__}.{type(model).__name__}, which is not from {MODEL}"
    )
