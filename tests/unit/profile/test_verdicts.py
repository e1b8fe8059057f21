import json
from pathlib import Path

import pytest

from dsv4_patch.tools.cli import main

# A published GLM-5.1 capture (TP16, EP32, W8A8, MTP 3): calls, and their milliseconds.
GLM = {
    "DispatchFFNCombine": (12007, 4574.4),
    "QuantBatchMatmulV3": (54036, 1378.4),
    "SparseFlashAttention": (12469, 1284.8),
    "AivKernel": (78382, 1174.7),
    "TransposeBatchMatMul": (24939, 549.6),
    "allgatherAicpuKernel": (249, 467.4),
    "MatMulV2": (17212, 407.5),
    "AscendQuantV2": (41104, 356.1),
    "ForeachAddList": (12008, 213.6),
    "reduce_scatterAicpuKernel": (171, 172.4),
}
UNFUSED = {"MoeDistributeDispatchV2": (400, 9), "GroupedMatmul": (800, 9), "MatMulV2": (900, 9)}
V4 = {"SparseAttnSharedkv": (430, 9), "InplacePartialRotaryMul": (1290, 9)}
KERNELS = [each.parent.name for each in Path(__file__).parents[3].glob("kernels_*/**/kernel.py")]


@pytest.fixture
def statistics(tmp_path):
    def write(ops, name="op_statistic.csv"):
        rows = (f"{op},{count},{ms * 1e3}\n" for op, (count, ms) in ops.items())
        (tmp_path / name).write_text("OP Type,Count,Total Time(us)\n" + "".join(rows))
        return tmp_path / name

    return write


@pytest.fixture
def details(tmp_path):
    def write(*calls):
        rows = (f'{op},{op},1,"""{shapes}"""\n' * count for op, shapes, count in calls)
        (tmp_path / "k.csv").write_text("Name,Type,Duration(us),Input Shapes\n" + "".join(rows))
        return tmp_path / "k.csv"

    return write


@pytest.fixture
def profile(capsys):
    def profile(*given):
        status = main(["profile", *map(str, given)])
        text = capsys.readouterr().out
        assert main(["profile", "--json", *map(str, given)]) == status
        return json.loads(capsys.readouterr().out) | {"status": status, "text": text}

    return profile


@pytest.fixture
def verdict(profile, tmp_path):
    def verdict(capture, variables="", flags=""):
        (tmp_path / "run.sh").write_text(f"{variables} vllm serve m {flags}")
        report = profile(capture, "--expect", tmp_path / "run.sh")
        found = report["expect"][0]["verdict"]
        assert report["status"] == (found == "contradicted")
        assert found in report["text"]
        return found

    return verdict


def implied(report):
    return {each["topic"]: each["value"] for each in report["configuration"]}


def test_the_glm_capture(profile, statistics):
    report = profile(statistics(GLM))
    found = implied(report)
    assert [found[each] for each in ("MoE", "quantisation", "attention")] == [
        "fused MC2",
        "W8A8",
        "sparse attention",
    ]
    assert found["parallelism"].startswith("tensor parallelism")
    assert report["pairs"] == [["DispatchFFNCombine", "ForeachAddList"]]
    assert "enable_fused_mc2" in report["ops"][0]["behind"]
    first, second = (line.count("#") for line in report["text"].splitlines()[3:5])
    assert (first, second) == (20, 6)


@pytest.mark.parametrize(
    ("ops", "variables", "flags", "expected"),
    [
        (GLM, "VLLM_ASCEND_ENABLE_FUSED_MC2=1", "", "confirmed"),
        (GLM, "VLLM_ASCEND_ENABLE_FUSED_MC2=0", "", "contradicted"),
        (GLM, "VLLM_ASCEND_ENABLE_FUSED_MC2=$X", "", "not visible"),
        (UNFUSED, "", """--additional-config '{"enable_fused_mc2": 1}'""", "contradicted"),
        (V4, "VLLM_ASCEND_ENABLE_FUSED_MC2=1", "", "not visible"),
        (GLM, "", "-q ascend", "confirmed"),
        (UNFUSED, "", "--quantization ascend", "contradicted"),
        (GLM, "", "--tensor_parallel_size 16", "confirmed"),
        (UNFUSED, "", "-tp 16", "not visible"),
        (GLM, "", "--async-scheduling", "not visible"),
        (GLM, "", "--speculative-config.num_speculative_tokens 3", "not visible"),
        (V4, "VLLM_ASCEND_DSV4_ENABLE=fused-kernels", "", "contradicted"),
        (V4, "VLLM_ASCEND_DSV4_ENABLE=fused-kernels VLLM_ASCEND_DSV4_SKIP=all", "", "confirmed"),
        (V4, "VLLM_ASCEND_DSV4_ENABLE=prefix-cache", "", "not visible"),
    ],
)
def test_a_settings_verdict(verdict, statistics, ops, variables, flags, expected):
    assert verdict(statistics(ops), variables, flags) == expected


def test_each_of_our_kernels_is_known(verdict, statistics):
    assert len(KERNELS) == 8
    for name in KERNELS:
        capture = statistics(V4 | {name: (43, 1)})
        assert verdict(capture, "VLLM_ASCEND_DSV4_ENABLE=fused-kernels") == "confirmed"


def test_details_with_no_communication_contradict_several_ranks(verdict, details):
    assert verdict(details(("MatMulV2", "4,8", 9)), flags="-tp 8") == "contradicted"


def test_drafts_are_told_from_the_batch_size_by_the_block_table(profile, verdict, details):
    def attention(tokens, requests, calls):
        return "SparseAttnSharedkv", f"{tokens},8,512;9,128,1,512;;;;{requests},64", calls

    capture = details(attention(16, 4, 430), attention(4, 4, 20), attention(8192, 1, 43))
    found = implied(profile(capture))
    assert (found["draft tokens"], found["prefill tokens"]) == ("3", "8192 (43 calls)")
    for drafts, expected in ((3, "confirmed"), (1, "contradicted"), (15, "contradicted")):
        assert verdict(capture, flags=f"-sc.num_speculative_tokens {drafts}") == expected
    assert verdict(capture, flags="--max-num-batched-tokens 8K") == "confirmed"
    assert verdict(capture, flags="--max-num-batched-tokens 4096") == "contradicted"


def test_without_one_they_are_told_as_if_one_request_ran(profile, verdict, details):
    capture = details(*(("QuantBatchMatmulV3", f"{n},64;64,8", 9) for n in (1, 4, 220, 222)))
    found = implied(profile(capture))
    assert (found["draft tokens"], found["prefill tokens"]) == ("3", "220 to 222 (18 calls)")
    for drafts, expected in ((3, "confirmed"), (1, "not visible"), (5, "contradicted")):
        assert verdict(capture, flags=f"-sc.num_speculative_tokens {drafts}") == expected


def test_a_key_in_the_script_is_never_printed(profile, statistics, tmp_path):
    (tmp_path / "run.sh").write_text("export HF_TOKEN=hush; vllm serve m --api-key hush")
    assert "hush" not in str(profile(statistics(GLM), "--expect", tmp_path / "run.sh"))


def test_against_a_capture_of_half_the_length(profile, statistics):
    same = {"Cast": (70, 1), "Mul": (50, 1), "Slow": (30, 1)}
    gone = {"Add": (300, 1), "RmsNorm": (300, 1), "SwiGlu": (120, 1), "Lone": (7, 1)}
    before = statistics(same | gone | {"MoeDistributeCombineV2": (40, 1)}, "before.csv")
    after = {"Cast": (140, 2), "Mul": (100, 2), "Slow": (60, 5), "AddRmsNorm": (601, 1)}
    after |= {"SwiGluV2": (240, 1), "DispatchFFNCombine": (80, 1), "New": (999, 1)}
    found = profile(statistics(after), "--against", before)["against"]
    assert {each["after"]: (each["kind"], each["before"]) for each in found["replaced"]} == {
        "AddRmsNorm": ("fused", ["Add", "RmsNorm"]),
        "SwiGluV2": ("renamed", ["SwiGlu"]),
        "DispatchFFNCombine": ("fused", ["MoeDistributeCombineV2"]),
    }
    assert [each["after"]["name"] for each in found["changed"]] == ["Slow"]
    assert "New" in str(found["appeared"])
    assert "Lone" in str(found["vanished"])
    assert "No change" in profile(before, "--against", before)["text"]
