"""How rules are run. stacks/every_stack/test_launch_rules.py runs them on real releases."""

import json
import subprocess
import sys

import pytest

from dsv4_patch.launch.finding import error
from dsv4_patch.launch.rule import RuleFailed, Stage, discover_rules, rule, v4
from dsv4_patch.launch.rules import sampling
from dsv4_patch.models.longcat import LITE
from dsv4_patch.overlay.discovery import discover
from dsv4_patch.overlay.start_up import Refusal
from dsv4_patch.patches._launch_rules import _enforce
from support.doctor import write_headers
from support.launch_cases import DOCTOR_ONLY, ENFORCED

ALWAYS = rule(needed_with=None)
VERIFY = "--additional-config.rejection_sampler_config"
METHOD = "--speculative-config.rejection_sample_method"


def test_an_exception_in_a_rule_is_reported_as_our_bug(facts):
    @ALWAYS
    def broken(facts):
        yield error(facts.config["no such key"], "")

    with pytest.raises(RuleFailed, match=r"broken failed with KeyError.* a bug in dsv4-patch"):
        list(broken.findings(facts()))


def test_a_server_stops_on_a_broken_rule_and_says_how_to_start_without_it(facts, monkeypatch):
    broken = rule(lambda facts: 1 / 0, enforced_by="lossless-check")(lambda facts: [])
    monkeypatch.setattr("dsv4_patch.launch.rule.discover_rules", lambda: [broken])
    launch = facts()
    with pytest.raises(Refusal, match=r"a bug in dsv4-patch.*DSV4_SKIP=lossless-check$"):
        _enforce(launch.overlay.named("lossless-check"), Stage.CONFIG, launch)


def test_an_error_becomes_a_warning_if_something_unknown_may_make_it_untrue(facts):
    @rule(v4, needed_with=None)
    def missing(facts):
        yield error("x is missing", "add it", absent=True)

    def said(*launch):
        return [(each.level, each.cause) for each in missing.findings(facts(*launch))]

    assert said("", "DeepSeek-V4") == [("error", "x is missing")]
    assert said("-tp 2 $MORE", "DeepSeek-V4") == [("warning", "unless $MORE sets it: x is missing")]
    assert said("", "model") == [("warning", "if the model is DeepSeek-V4: x is missing")]


def test_rules_have_different_names_and_name_only_patches_that_exist():
    rules = [*discover_rules(), *discover_rules("dsv4_patch.tools.doctor")]
    assert len({each.name for each in rules}) == len(rules)
    patches = discover()
    for each in rules:
        assert each.enforced_by is None or any(map(each.belongs_to, patches)), each.name


def test_every_rule_has_a_case_in_the_comparison_with_real_releases():
    enforced = {each.name for each in discover_rules() if each.enforced_by}
    assert {case.rule for case in ENFORCED} - {None} == enforced
    assert {case.rule for case in DOCTOR_ONLY} == {
        each.name for each in discover_rules()
    } - enforced


def test_a_starting_server_needs_no_package_of_doctors():
    source = (
        "import sys; import dsv4_patch.patches._live_facts; "
        "from dsv4_patch.launch.rule import discover_rules; assert discover_rules(); "
        "assert not {'yaml', 'tree_sitter', 'wrapt', 'torch'} & set(sys.modules)"
    )
    subprocess.run([sys.executable, "-c", source], check=True)


def test_every_patch_can_tell_from_a_script_whether_it_is_needed(facts, tmp_path):
    def affected(*launch):
        return {patch.name for patch in discover() if patch.affects(facts(*launch).vllm_config)}

    assert "window-rope" in affected()
    assert not any("longcat" in name for name in affected())
    for_parallelism = {"pipeline-fence", "dummy-steps", "prefix-routing"}
    assert affected("-pp 2 -dp $N") - affected() == for_parallelism
    everything = "-tp 2 -pp 2 -dp 2 --kv-transfer-config.kv_connector X --speculative-config.method"
    lite = write_headers(tmp_path / "lite", {"architectures": [LITE]})
    launches = ((f"{everything} mtp",), (f"{everything} dspark",), (f"{everything} mtp", lite))
    assert set().union(*(affected(*each) for each in launches)) == {p.name for p in discover()}


def test_a_field_that_a_script_does_not_give_cannot_be_read_with_a_default(facts):
    with pytest.raises(NotImplementedError, match="a patch reads lora_config"):
        getattr(facts().vllm_config, "lora_config", None)


@pytest.mark.parametrize(
    ("setting", "value", "tokens", "is_refused"),
    [
        (f"{VERIFY}.enable_block_verify", True, 3, True),
        (f"{VERIFY}.enable_block_verify", True, 2, False),
        (f"{VERIFY}.enable_entropy_verify", True, 1, True),
        (f"{VERIFY}.enable_entropy_verify", "false", 1, False),
        (f"{VERIFY}.enable_entropy_verify", True, 0, False),
        (METHOD, "synthetic", 1, True),
        (METHOD, "standard", 1, False),
        # This release does not read it.
        ("--additional-config.enable_reduce_sample", True, 0, False),
    ],
)
def test_a_lossy_setting_is_refused_only_where_it_acts(facts, setting, value, tokens, is_refused):
    flags = f"{setting} '{json.dumps(value)}'"
    if tokens:
        flags += f" --speculative-config.num_speculative_tokens {tokens}"
    modules = {
        "vllm_ascend/ascend_config.py": "enable_block_verify = enable_entropy_verify = 0",
        "vllm/config/speculative.py": "rejection_sample_method = 0",
    }
    launch = facts(flags, modules=modules)
    rules = [each for each in discover_rules() if each.check.__module__ == sampling.__name__]
    found = [finding for each in rules for finding in each.check(launch)]
    assert len(found) == is_refused
    assert all(setting.rpartition(".")[2] in each.cause for each in found)
