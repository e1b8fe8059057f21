"""Runs a patch's launch rules when a server starts. The rules are in `dsv4_patch.launch`."""

from collections.abc import Callable
from typing import TYPE_CHECKING, Any

from dsv4_patch.overlay import Patch
from dsv4_patch.overlay.start_up import Refusal, logger
from dsv4_patch.patches._adapters.config import ModelConfig, VllmConfig
from dsv4_patch.patches._seams import CREATE_ENGINE_CONFIG, CREATE_MODEL_CONFIG

if TYPE_CHECKING:
    from dsv4_patch.launch.facts import LaunchFacts
    from dsv4_patch.launch.rule import Stage


def enforce_launch_rules(patch: Patch) -> None:
    """Declares that the patch runs the rules that name it, or its group, in `enforced_by`.

    The rules are imported only by a process that builds a config.
    """
    patch.relies_on(CREATE_ENGINE_CONFIG, "self.create_model_config()")

    @patch.wraps(CREATE_MODEL_CONFIG, pinned=False)
    def check_arguments(create: Callable[..., ModelConfig], arguments: object) -> ModelConfig:
        from dsv4_patch.launch.rule import Stage
        from dsv4_patch.patches._live_facts import ArgumentFacts, EngineOptions

        facts = ArgumentFacts(EngineOptions.of(arguments))
        _enforce(patch, Stage.ARGUMENTS, facts)
        model_config = create(arguments)
        # For some models, such as one on ModelScope, only vllm can find out the architecture.
        if facts.architectures != model_config.architectures:
            facts.found_by_vllm = model_config.architectures
            _enforce(patch, Stage.ARGUMENTS, facts)
        return model_config

    @patch.wraps(CREATE_ENGINE_CONFIG, pinned=False)
    def check_config(
        create: Callable[..., VllmConfig], arguments: object, *args: Any, **kwargs: Any
    ) -> VllmConfig:
        from dsv4_patch.launch.rule import Stage
        from dsv4_patch.patches._live_facts import ConfigFacts, EngineOptions

        options = EngineOptions.of(arguments)
        config = create(arguments, *args, **kwargs)
        _enforce(patch, Stage.CONFIG, ConfigFacts(options, config))
        return config


def _enforce(patch: Patch, stage: "Stage", facts: "LaunchFacts") -> None:
    from dsv4_patch.launch.rule import RuleFailed, discover_rules

    rules = [each for each in discover_rules() if each.stage is stage and each.belongs_to(patch)]
    try:
        findings = [found for rule in rules for found in rule.findings(facts)]
    except RuleFailed as failure:
        skip = facts.overlay.settings.also_skipping([patch.name])
        raise Refusal(f"{failure}. To start without {patch.name}, set {skip}") from failure
    for found in findings:
        if found.level == "warning":
            logger.warning("dsv4-patch: %s", found)
    if errors := [str(found) for found in findings if found.level == "error"]:
        raise Refusal("; and ".join(errors))
