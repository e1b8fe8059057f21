"""LongCat-Flash-Lite, and plain Flash, through the real Ascend worker on the twin."""

import json
from functools import partial
from pathlib import Path

import pytest

from devkit.server import FORK, ServerExited, mtp, serve
from devkit.twin import TOLERANCE, W8A8, graph_mode, random_prompts
from support.api import Api
from support.launching import PATCHED, SPAWN, STOCK, execute, failed_start, refusal, without
from support.twin import CLEARLY_WRONG, has_mixed_batch, twin_starter

pytestmark = pytest.mark.releases(">=0.13.0rc3")
on_its_release = pytest.mark.releases("==0.26.0rc1")
for_plain_flash = pytest.mark.releases(">=0.23.0rc1,<=0.26.0rc1")

EOS = 2
SIZES = ("--max-model-len", "1024", "--max-num-seqs", "4", "--max-num-batched-tokens", "160")
SIZES += ("--num-gpu-blocks-override", "40")
EAGER = (*SIZES, "--enforce-eager")
TWO_RANKS = (*EAGER, "--tensor-parallel-size", "2")


def prompts(*lengths):
    """Prompts with an EOS at the start, twice in a row, around a block's edge, and at the end."""
    places = (0, 7, 8, 20, 23, 126, 158, 159, 255)
    return [
        [EOS if n in (*places, len(prompt) - 1) else token for n, token in enumerate(prompt)]
        for prompt in random_prompts(*lengths)
    ]


@pytest.fixture(scope="package")
def longcat(stack, checkpoint):
    return twin_starter(stack.image, checkpoint, "--longcat")


@pytest.fixture
def error(oracle):
    return lambda server, run: oracle.logit_error(server.checkpoint, run).worst


@pytest.fixture(scope="class")
def server(longcat):
    with longcat(SIZES) as server:
        yield server


@on_its_release
class TestLongcatWithVllmsDefaults:
    """Async scheduling, prefix caching, no compilation and full graphs."""

    @pytest.mark.verifies("longcat-ngram")
    def test_chunks_mixed_batches_and_graphs(self, server, error):
        run = server.generate(prompts(30, 333, 171, 5), 12)
        assert has_mixed_batch(run)
        assert any(start and count > 1 for step in run.steps for start, count in step)
        assert run.ranks[0]["events"]["graph replays"] > 5
        assert "CompilationMode.NONE" in server.server.log.read_text()
        assert error(server, run) < TOLERANCE

    def test_a_prefix_hit(self, server, error, oracle):
        cold = server.generate(prompts(300), 6, cache_salt="hit")
        hit = server.generate(prompts(300), 6, cache_salt="hit")
        assert (cold.hit_tokens, hit.hit_tokens) == (0, 256)
        assert error(server, cold) < TOLERANCE
        assert oracle.resumed_error(server.checkpoint, hit).worst < TOLERANCE

    def test_preemption(self, server, error):
        server.probe("preempt_at", 133)
        run = server.generate(prompts(125, 122), 20, cache_salt="preempted")
        assert run.preempted >= 2
        assert error(server, run) < TOLERANCE

    def test_loading_again_scales_once_and_renews_the_tables(self, server, oracle, checkpoint):
        other = checkpoint("--longcat", "--seed", "1")
        for folder, how in ((server.checkpoint, "some"), (other, "reload")):
            server.probe("load_again", folder, how)
            run = server.generate(prompts(40), 3)
            assert oracle.logit_error(folder, run).worst < TOLERANCE
        server.probe("undo", "longcat-latent-norms")
        for _ in range(2):
            server.probe("load_again", other, "some")
        assert oracle.logit_error(other, server.generate(prompts(41), 3)).worst > CLEARLY_WRONG


@on_its_release
@pytest.mark.parametrize(
    "flags",
    [
        TWO_RANKS,
        (*TWO_RANKS, "--enable-expert-parallel", "--additional-config.enable_flashcomm1", "true"),
        (*EAGER, "--data-parallel-size", "2", "--enable-expert-parallel"),
        (*EAGER, "--pipeline-parallel-size", "2"),
    ],
    ids=["tensor", "experts with FlashComm1", "data", "pipeline"],
)
def test_longcat_on_two_ranks(longcat, error, flags):
    with longcat(flags) as server:
        assert error(server, server.generate(prompts(201, 30), 5)) < TOLERANCE


@on_its_release
def test_longcat_with_rejected_drafts(longcat, error):
    drafts = {"method": "ngram", "num_speculative_tokens": 3, "prompt_lookup_max": 2}
    with longcat(
        (*EAGER, "--speculative-config", json.dumps(drafts | {"prompt_lookup_min": 1}))
    ) as server:
        run = server.generate(prompts(400, 390), 25)
    assert run.drafted - run.accepted > 10
    assert error(server, run) < TOLERANCE


@on_its_release
def test_longcat_in_int8(longcat, oracle):
    with longcat((*EAGER, *W8A8), written_with=("--w8a8",)) as server:
        run = server.generate(prompts(100), 4)
    # This oracle does not round activations. One wrong expert or table gives about 1.
    assert oracle.logit_error(server.checkpoint, run).median < 0.1
    with pytest.raises(ServerExited, match=r"KeyError: .*fused_qkv_a_proj\.weight"):
        longcat((*EAGER, *W8A8), without("longcat-packed-modules"), ("--w8a8",)).__enter__()


@on_its_release
def test_longcat_chats_in_bf16_with_no_remote_code(stack, checkpoint):
    folder = checkpoint("--longcat", "--remote-code")
    flags = (*SIZES, "--gpu-memory-utilization", "0.2")
    with serve(stack.image, folder, flags, worker=(), **PATCHED | SPAWN) as server:
        client = Api(server)
        body = {"model": client.model, "messages": [{"role": "user", "content": "Hi"}]}
        reply = client.post("/v1/chat/completions", body | {"max_tokens": 9, "temperature": 0})
        assert "dsv4-patch in rank 0" in server.log.read_text()
    assert reply.json()["choices"][0]["message"]["content"]


@for_plain_flash
@pytest.mark.verifies(
    "longcat-config", "longcat-layer-names", "longcat-zero-experts", "longcat-latent-norms"
)
def test_plain_longcat_flash_compiled(longcat, error):
    graphs = graph_mode("enable_npugraph_ex", "fuse_muls_add")
    with longcat((*SIZES, *graphs), written_with=("--flash",)) as server:
        run = server.generate(prompts(200, 30), 6)
    assert run.ranks[0]["events"]["graph replays"] > 0
    assert error(server, run) < TOLERANCE


@for_plain_flash
@pytest.mark.parametrize(
    ("patch", "symptom"),
    [
        ("longcat-layer-names", "should only contain one integer"),
        ("longcat-zero-experts", "moe_gating_top_k|zero_expert_output"),
        ("longcat-config", r"not initialized from checkpoint: .*layers\.\d\d\."),
    ],
)
def test_plain_longcat_fails_without(longcat, patch, symptom):
    with pytest.raises(ServerExited, match=symptom):
        longcat(EAGER, without(patch), ("--flash",)).__enter__()


@on_its_release
def test_longcat_lite_fails_on_stock(stack, checkpoint, longcat):
    log = failed_start(stack.image, checkpoint("--longcat"), EAGER, STOCK)
    assert "longcat_flash_ngram` but Transformers does not recognize" in log
    with pytest.raises(ServerExited, match="requires the V2 model runner"):
        longcat(EAGER, without("longcat-ngram")).__enter__()


def test_longcat_is_refused_where_it_cannot_run(stack, checkpoint):
    refuse = partial(refusal, stack.image, checkpoint("--longcat"))
    if stack.name == "0.26.0rc1":
        assert "unset VLLM_USE_V2" in refuse(EAGER, PATCHED | {"VLLM_USE_V2_MODEL_RUNNER": "1"})
        assert "cannot build LongCat's drafter" in refuse(mtp(1), PATCHED)
        assert "remove --enable-prompt-embeds" in refuse(("--enable-prompt-embeds",), PATCHED)
    else:
        assert "only on vllm-ascend 0.26.0rc1" in refuse(EAGER, PATCHED)
    if stack.since(30):
        plain = checkpoint("--longcat", "--flash")
        assert "use vllm-ascend 0.26.0rc1 or 0.23.0" in refusal(stack.image, plain, EAGER, PATCHED)


@on_its_release
def test_longcat_ids_under_any_schedule(stack):
    script = Path(__file__).parent / "in_stack/ngram_ids.py"
    assert "all agree" in execute(stack.image, stack.image.python, script, **FORK).stdout
