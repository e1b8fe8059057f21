"""The tutorials' A2 and A3 deployments, against the launch rules and our table of recipes."""

import pytest

from dsv4_patch.launch.connectors import connectors_in
from dsv4_patch.launch.options import KV_TRANSFER_CONFIG
from dsv4_patch.launch.shell.interpreter import Script
from dsv4_patch.launch.shell.serve_command import Launch
from dsv4_patch.launch.shell.unknown import origins
from dsv4_patch.tools.doctor.diagnosis import Question
from support.doctor import EXPORTS, doctor_for
from support.launch_cases import CACHING
from support.recipes import PREFILL, recipes_of
from support.tutorials import snippets_of

# That release's sdist has no V4 tutorial.
pytestmark = pytest.mark.releases(">=0.13.0rc3,!=0.20.2rc1")

# What launch_online_dp.py gives a node's script: its cards, its port, the DP size, rank, address
# and port, and the TP and PCP sizes.
NODE_ARGUMENTS = ("0,1,2,3", "8000", "2", "0", "127.0.0.1", "12321", "2", "2")
READ_BY_THE_RULES = ("-parallel-size", KV_TRANSFER_CONFIG, ".kv_connector", "-additional-config")

# These settings do not change what a worker computes, or the twin's tests choose their own.
NO_FEATURES = (
    *("--host", "--port", "--served-model-name", "--api-server-count", "--seed"),
    *("--data-parallel-address", "--data-parallel-rank", "--data-parallel-rpc-port"),
    *("--max-model-len", "--max-num-batched-tokens", "--max-num-seqs", "--gpu-memory-utilization"),
    *("--tokenizer-mode", "--tool-call-parser", "--reasoning-parser", "--enable-auto-tool-choice"),
    *("--trust-remote-code", "--safetensors-load-strategy", "--model-loader-extra-config"),
    "--compilation-config.cudagraph_capture_sizes",
    "--additional-config.enable_cpu_binding",
    *("VLLM_RPC_TIMEOUT", "VLLM_EXECUTE_MODEL_TIMEOUT_SECONDS", "VLLM_ENGINE_READY_TIMEOUT_S"),
    "VLLM_SERVER_DEV_MODE",
    # These go with a connector, which the table leaves out.
    KV_TRANSFER_CONFIG,
    "--no-disable-hybrid-kv-cache-manager",
    "--additional-config.recompute_scheduler_enable",
    "--additional-config.scheduler_config.recompute_scheduler_enable",
)
# A recipe may spell these out.
DEFAULTS = {
    "--enable-prefix-caching": True,
    "--attention-config.indexer_kv_dtype": "int8",
    "--additional-config.ascend_compilation_config.enable_npugraph_ex": True,
}


def deployments(stack, folder, prelude=""):
    """Yields each A2 or A3 snippet, with its script."""
    for snippet in snippets_of(stack.name):
        if snippet.is_text_v4 and snippet.is_for_a2_or_a3:
            (folder / "run.sh").write_text(prelude + snippet.script)
            yield snippet, Script.read(folder / "run.sh", {}, NODE_ARGUMENTS)


def test_no_deployment_is_refused_with_prefix_cache(stack, tmp_path):
    doctor, refusals, kinds = doctor_for(stack.name), set(), set()
    for snippet, script in deployments(stack, tmp_path, f"{EXPORTS}export {CACHING}\n"):
        kinds.add(snippet.is_for_pro)
        # A rule says nothing about a value that it does not know.
        for setting, value in Launch(script.commands[0], doctor.release.flags).settings():
            assert not (setting.endswith(READ_BY_THE_RULES) and origins(value)), (snippet, setting)
        for result in doctor.diagnose(Question(script, ["launch"], soc="A3")):
            if "prefix-cache has not been proved" in str(result.finding):
                refusals.add((str(snippet), result.rule))
    assert kinds == ({False} if stack.is_rc3 else {False, True})
    assert not refusals


def features_of(stack, command):
    """Returns the settings that make a launch one mix of features, and not another."""
    launch = Launch(command, doctor_for(stack.name).release.flags)
    settings = {
        setting: value
        for setting, value in launch.settings()
        if setting.startswith(("--", "VLLM_"))
        and not any(f"{setting}.".startswith(f"{each}.") for each in NO_FEATURES)
    }
    role = launch.get(f"{KV_TRANSFER_CONFIG}.kv_role")
    # Only the connector's config says how many ranks launch_online_dp.py gives a node.
    for connector in connectors_in(launch.document(KV_TRANSFER_CONFIG)):
        if sizes := connector.extra_config.get("prefill" if role == PREFILL else "decode"):
            settings["--tensor-parallel-size"] = sizes["tp_size"]
    settings |= {name: int(size) > 1 for name, size in settings.items() if "parallel-size" in name}
    settings["--speculative-config.method"] = settings["--speculative-config.method"].removeprefix(
        "deepseek_"
    )
    # 0.13.0rc3 has only this size.
    settings.setdefault("--block-size", "128")
    defaults = dict(DEFAULTS)
    if not stack.is_rc3:
        defaults["--async-scheduling"] = True
    if stack.since(31):
        defaults["VLLM_USE_V2_MODEL_RUNNER"] = "1"
    return {(name, value) for name, value in settings.items() if value != defaults.get(name, False)}


@pytest.mark.releases("!=0.21.*,!=0.22.*,!=0.23.0rc1,!=0.24.*,!=0.25.*,!=0.27.*,!=0.28.*,!=0.29.*")
def test_the_table_has_each_mix_of_features_in_the_flash_recipes(stack, tmp_path):
    rows = {}
    for name, recipe in recipes_of(stack.name).items():
        words = ["vllm", "serve", "model", *recipe.flags(stack.name)]
        (command,) = Script.of_command(words, recipe.environment).commands
        rows[name] = features_of(stack, command) | set(recipe.environment.items())
    used, missing = set(), {}
    for snippet, script in deployments(stack, tmp_path):
        if not snippet.is_for_pro:
            features = features_of(stack, script.commands[0])
            nearest = min(rows, key=lambda name: len(rows[name] ^ features))
            used.add(nearest)
            if difference := rows[nearest] ^ features:
                missing[str(snippet)] = nearest, difference
    assert not missing
    assert used == rows.keys()
