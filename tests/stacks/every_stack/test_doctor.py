"""`doctor` on each release: its tutorials, common mistakes and the size of its KV cache."""

import json
import re
import shlex
from itertools import product

import pytest

from devkit.models import FLASH_CACHES, FLASH_SIZES, PRO_SIZES
from devkit.server import ServerExited, mtp
from devkit.twin import graph_mode
from dsv4_patch.tools.doctor.memory import GIB
from dsv4_patch.tools.doctor.rc3.memory import ring_cache
from dsv4_patch.tools.doctor.rules.memory import paged_cache
from support.doctor import DSPARK, findings, said, write_headers
from support.launch_cases import CACHING, connector, extra
from support.launching import PATCHED, execute
from support.tutorials import snippets_of
from support.twin import SIZES

pytestmark = pytest.mark.releases(">=0.13.0rc3")

JSON_FLAGS = ("--additional-config", "--speculative-config", "--kv-transfer-config", "-cc")
SETTING_KEYS = ("method", "model", "num_speculative_tokens", "kv_connector", "kv_role")
SETTING_KEYS += ("enable_fused_mc2", "enable_flashcomm1", "eplb_config", "cudagraph_mode")


# That release's sdist has no V4 tutorial.
@pytest.mark.releases("!=0.20.2rc1")
def test_the_releases_own_tutorials_give_no_false_error(stack, tmp_path):
    checked, errors = 0, []
    for snippet in snippets_of(stack.name):
        # 0.28.0rc1 has this tutorial, but not yet its model.
        if "V4.1" in snippet.page and not stack.since(29):
            continue
        (tmp_path / "run.sh").write_text(snippet.script)
        found = findings(stack.name, tmp_path / "run.sh")
        if snippet.is_text_v4:
            config = PRO_SIZES if snippet.is_for_pro else FLASH_SIZES
            drafter = {"drafter": DSPARK} if "dspark" in snippet.script else {}
            kind = "W4A8_DYNAMIC" if snippet.is_for_a2_or_a3 else None
            model = write_headers(tmp_path / str(checked), config, kind, **drafter)
            found += findings(stack.name, tmp_path / "run.sh", model)
        errors += {each.cause for each in found if each.level == "error"}
        checked += 1
    assert checked >= 5
    # These lines do fail, as test_launch_rules.py and the next test show.
    true_errors = {"0.24.0rc1": 26, "0.25.1rc1": 15, "0.26.0rc1": 2, "0.27.1rc1": 2}
    assert len(errors) == true_errors.get(stack.name, 0), errors
    assert all(re.search(r"enable_multithread_load|tokens \+ 1 \(6\)", each) for each in errors)


@pytest.mark.releases("==0.26.0rc1")
def test_speculative_tokens_that_do_not_fit_sequence_parallelism_do_fail(twin, doctor):
    drafts = json.dumps({"method": "mtp", "num_speculative_tokens": 2, "enforce_eager": True})
    graphs = graph_mode("fuse_muls_add", "enable_npugraph_ex")
    flags = (*SIZES, "--max-model-len", "999", "-tp", "2", "--enable-expert-parallel", *graphs)
    flags += ("--speculative-config", drafts)
    variable = {"VLLM_ASCEND_ENABLE_FLASHCOMM1": "1"}
    assert "must divide" in said(doctor(f"{next(iter(variable))}=1", shlex.join(flags)), "error")
    with pytest.raises(ServerExited, match="both a multiple of 3"), twin(flags, PATCHED | variable):
        pass


def test_stale_and_misspelt_names_are_warnings_that_say_what_to_do(stack, doctor):
    stale_since = {
        **dict.fromkeys(("ASCEND_A3_ENABLE", "USE_MULTI_GROUPS_KV_CACHE", "VLLM_USE_V1"), 0),
        **dict.fromkeys(("USE_MULTI_BLOCK_POOL", "VLLM_ASCEND_ENABLE_FLASHCOMM"), 20),
        "VLLM_TORCH_PROFILER_DIR": 20,
        "VLLM_RPC_TIMEOUT": 23,
        "HCCL_BUFFSIZE": 99,
        **dict.fromkeys(("VLLM_ASCEND_ENABLE_FUSED_MC2", "VLLM_ASCEND_BALANCE_SCHEDULING"), 27),
    }
    names = (*stale_since, "TRITON_ALLWAYS_COMPILE", "VLLM_ASCEND_DSV4_ENABLED")
    found = doctor(" ".join(f"{name}=1" for name in names), "-tp 2 --enable-expert-parallel")
    warnings = said(found, "warning")
    assert not said(found, "error")
    for name, minor in stale_since.items():
        assert (f"{name} is not read" in warnings) == stack.since(minor), name
    assert "use TRITON_ALWAYS_COMPILE" in warnings
    assert "the nearest name is VLLM_ASCEND_DSV4_ENABLE:" in warnings
    assert ("set enable_fused_mc2 in --additional-config" in warnings) == stack.since(27)


@pytest.mark.parametrize(
    ("variables", "flags", "level", "text", "minors"),
    [
        ("", "--tool-call-parser deepseek-v4", "error", "name is deepseek_v4", range(99)),
        ("VLLM_ASCEND_DSV4_SKIP=all", "--reasoning-parser deepseek_v4", "error", "has no", [13]),
        ("VLLM_ASCEND_DSV4_SKIP=fronted", "", "error", "Did you mean frontend", range(99)),
        ("USE_MULTI_BLOCK_POOL=0", "", "error", "export USE_MULTI_BLOCK_POOL=1", [13]),
        ("USE_MULTI_BLOCK_POOL=0", "$MORE", "warning", "unless $MORE sets it", [13]),
        ("VLLM_ASCEND_APPLY_DSV4_PATCH=0", "", "error", "its own DeepSeek-V4 patches", [20]),
        ("", "-tp 12", "error", "does not divide", range(99)),
        ("", "-tp $N", "warning", "--tensor-parallel-size ($N)", range(99)),
        ("ASCEND_RT_VISIBLE_DEVICES=0,1", "-tp 2 -dp 2", "error", "need 4 cards", range(99)),
        ("", extra(enable_cpu_binding="false"), "warning", "turns it ON", range(27)),
        ("", extra(enable_cpu_bindng=True), "warning", "name is enable_cpu_binding", range(27)),
        ("", extra(fuse_norm_quant=False), "warning", "a level down", range(27)),
        ("", f"{extra(a=1)} {extra()}", "warning", "given twice", range(99)),
        ("", "--block-size 256", "warning", "--block-size 256 is replaced", range(99)),
        ("", "--enforce-eager -cc.cudagraph_mode=FULL", "warning", "no effect", range(99)),
        ("VLLM_PREFIX_CACHE_RETENTION_INTERVAL=100", "", "error", "multiple", range(23, 30)),
        ("", "--prefix-cache-retention-interval 128", "error", "multiple", range(29, 99)),
        ("VLLM_ASCEND_ENABLE_FUSED_MC2=2", "", "warning", "runs plain MC2", range(24)),
        (
            "VLLM_ASCEND_ENABLE_FUSED_MC2=2 VLLM_ASCEND_DSV4_SKIP=model",
            "",
            *("error", "no SwiGLU limit", range(24)),
        ),
        ("", "--max-num-batched-tokens 64", "error", "at least 128", [13]),
        (
            "",
            extra(enable_fused_mc2=1, multistream_overlap_shared_expert=True),
            *("warning", "switches multistream_overlap_shared_expert off", range(23, 99)),
        ),
        (CACHING, "-pp 2", "error", "pipeline parallelism", [13, 20]),
        (CACHING, "--no-enable-prefix-caching", "note", "prefix-cache is enabled, but", range(99)),
        ("", "--no-enable-prefix-caching", "note", "prefix-cache", ()),
    ],
)
def test_a_mistake_is_caught_on_the_releases_that_check_it(
    stack, doctor, variables, flags, level, text, minors
):
    minor = int(stack.name.split(".")[1])
    assert (text in said(doctor(variables, flags), level)) == (minor in minors)


@pytest.mark.releases("==0.26.0rc1")
@pytest.mark.parametrize(
    ("variables", "flags", "text"),
    [
        (CACHING, "-pcp $N -dcp 2", "--decode-context-parallel-size"),
        (CACHING, f"-dcp $N {connector('kv_both')}", "the KV connector Example"),
        ("", '-tp 12 --additional-config "$EXTRA"', "does not divide"),
        ("", "--max-num-seqs $N --gpu-memory-utilization 90", "a share of at most 1"),
    ],
)
def test_an_unknown_value_does_not_hide_another_mistake(stack, doctor, variables, flags, text):
    assert text in said(doctor(variables, flags), "error")


def test_no_wrong_type_in_the_config_or_the_flags_breaks_a_rule(doctor, tmp_path):
    keys = (*FLASH_SIZES.keys() - {"architectures"}, "rope_scaling", "quantization_config")
    keys += ("dspark_block_size", "index_topk", "swiglu_limit", "expert_dtype")
    for value in ("4", None, 0, -1, 0.5, 1e999, [], ["4"], {"factor": "4"}):
        settings = json.dumps(dict.fromkeys(SETTING_KEYS, value))
        flags = " ".join(f"{flag} '{settings}'" for flag in JSON_FLAGS)
        for config in (FLASH_SIZES, FLASH_SIZES | dict.fromkeys(keys, value)):
            folder = write_headers(tmp_path / "model", config)
            for area, given in product(("launch", "checkpoint"), (flags, shlex.join(mtp(1)))):
                found = doctor(CACHING, given, folder=folder, area=area)
                assert "bug in dsv4-patch" not in said(found, "warning")


def test_the_model_may_follow_a_flag(doctor):
    for flag in ("--port 8000", "--enforce-eager"):
        assert not said(doctor("", "/models/DeepSeek-V4", model=flag), "error")


def test_the_launch_against_the_checkpoint(stack, doctor, tmp_path):
    def errors(flags, **options):
        return said(doctor("", f"-q ascend {flags}", folder=july, **options), "error")

    july = write_headers(tmp_path / "july", FLASH_SIZES | {"dspark_block_size": 5}, drafter=DSPARK)
    fits = "-tp 8 --enable-expert-parallel --max-model-len 65536 --max-num-seqs 16"
    assert not errors(fits, soc="A2")
    assert "8 output groups" in errors("-tp 16")
    assert "256 experts among 24 ranks" in errors(f"{fits} -dp 3")
    assert "GiB on each card" in errors("-tp 4", soc="A2")
    assert "its drafter is DSpark" in errors(f"{fits} --speculative-config.method mtp")
    note = said(doctor("", fits, folder=july), "note")
    weights, requests = re.search(r"([\d.]+) GiB of weights.* holds (\d+) requests", note).groups()
    assert 33 < float(weights) < 36
    assert 20 < int(requests) < 50


def test_the_estimate_of_the_cache_is_the_real_engines(stack, soak):
    flags = ("--max-model-len", "65536", "--max-num-seqs", "4", "--block-size", "128")
    report = soak.run(flags, "alike", arguments={"count": 1, "prompt": 9, "reply": 1}, kv_gib=12)
    assert not report.faults
    if stack.is_rc3:
        real = min(report.pool_blocks[0] // 128, report.pool_blocks[1] // 4)
        assert 12 * GIB // ring_cache(FLASH_CACHES, 65536, 4).per_request == real
        return
    in_flight = 8192 * (2 if stack.name == "0.23.0" or stack.since(26) else 1)
    logged = re.findall(r"concurrency for 65,536 tokens per request: ([\d.]+)x", soak.log)[-1]
    estimate = 12 * GIB / sum(paged_cache(FLASH_CACHES, 128, 65536, in_flight))
    assert estimate == pytest.approx(float(logged), rel=0.12 if stack.name == "0.29.0rc1" else 0.05)


def test_the_command_imports_no_back_end_and_misses_only_the_compiled_ops(stack, tmp_path):
    words = ["doctor", "--json", "--model", str(write_headers(tmp_path))]
    words += ["--", "vllm", "serve", "m", "-tp", "8", "-q", "ascend", "--api-key", "hush"]
    source = (
        f"import sys; from dsv4_patch.tools.cli import main; status = main({words}); "
        "sys.exit(9 if {'torch', 'vllm', 'vllm_ascend'} & set(sys.modules) else status)"
    )
    printed = execute(stack.image, stack.image.python, "-c", source, status=1, **PATCHED).stdout
    (error,) = (each for each in json.loads(printed)["findings"] if each["level"] == "error")
    assert "custom ops are missing" in error["cause"]
    assert "the import hook is active" in printed
    assert "hush" not in printed
