"""The target model against transformers."""

import json
import re

import pytest

from devkit.server import FORK, ServerExited, mtp
from devkit.twin import TOLERANCE, W8A8, random_prompts, serve_on_twin
from support.launching import PATCHED, STOCK, without
from support.twin import CLEARLY_WRONG, EAGER, has_mixed_batch

slow = pytest.mark.slow


def in_chunks(server, chunk, *lengths, new_tokens=6):
    server.probe("set_chunk", chunk)
    server.probe("poison")
    return server.generate(random_prompts(*lengths), new_tokens)


@pytest.mark.parametrize(
    ("chunk", "length"),
    # In 1155 and 770, the last chunk's tail lands on the ring rows that it has yet to fetch.
    [
        (128, 630),
        (256, 630),
        (384, 1155),
        (512, 1103),
        (384, 770),
        pytest.param(8192, 8579, marks=slow),
    ],
)
@pytest.mark.verifies("chunk-overlap", "swiglu-limit")
def test_prefill_in_chunks(patched, oracle, chunk, length):
    run = in_chunks(patched, chunk, length)
    assert run.steps[0] == [[0, chunk]]
    assert oracle.logit_error(patched.checkpoint, run).worst < TOLERANCE
    assert run.ranks[0]["events"]["unmapped reads"] == 0


def test_mixed_batches_and_slots_that_are_used_again(patched, oracle):
    run = in_chunks(patched, 384, 1, 1200, 900, 127, 515, new_tokens=12)
    assert has_mixed_batch(run)
    assert oracle.logit_error(patched.checkpoint, run).worst < TOLERANCE


def test_a_context_long_enough_for_the_indexer_to_select(patched, oracle):
    run = in_chunks(patched, 0, 2400)
    assert oracle.logit_error(patched.checkpoint, run).worst < TOLERANCE


def test_decoding_across_boundaries(patched, oracle, no_speculation):
    assert oracle.logit_error(patched.checkpoint, no_speculation).worst < TOLERANCE


def test_stock_computes_another_model(stock, oracle):
    assert oracle.logit_error(stock.checkpoint, in_chunks(stock, 0, 200)).median > 0.1


@pytest.mark.parametrize("chunk", [384, 512])
def test_on_stock_the_chunk_size_changes_the_logits(stock, oracle, chunk):
    short, also_short, long = (in_chunks(stock, n, 1000, new_tokens=1) for n in (128, 256, chunk))
    assert oracle.difference(short, also_short).worst < TOLERANCE
    assert oracle.difference(short, long).worst > CLEARLY_WRONG
    assert long.ranks[0]["events"]["unmapped reads"] > 0


@slow
@pytest.mark.parametrize("patch", ["swiglu-limit", "window-rope"])
def test_each_patch_to_the_maths_is_needed(twin, oracle, patch):
    with twin(EAGER, without(patch)) as server:
        run = in_chunks(server, 0, 200)
    assert oracle.logit_error(server.checkpoint, run).median > CLEARLY_WRONG


@slow
def test_preempted_requests_are_recomputed_exactly(twin, oracle):
    """The pool has too few ratio-128 blocks, and each request needs one from its 128th token on."""
    flags = (*EAGER, *mtp(2), "--max-model-len", "1024", "--max-num-seqs", "14")
    with twin((*flags, "--num-gpu-blocks-override", "128")) as server:
        run = in_chunks(server, 128, *range(110, 124), new_tokens=22)
    assert run.preempted > 0
    assert oracle.logit_error(server.checkpoint, run).worst < TOLERANCE


@slow
def test_the_last_blocks_of_the_rebalanced_pools_fit_their_tensors(twin, oracle):
    """The twin refuses a row past a tensor's end. Stock's pools would hold one of these."""
    flags = (*EAGER, "--max-num-seqs", "12", "--num-gpu-blocks-override", "256")
    with twin(flags) as server:
        run = in_chunks(server, 0, *range(128, 140), new_tokens=3)
    assert max(map(len, run.steps)) > 8
    assert oracle.logit_error(server.checkpoint, run).worst < TOLERANCE


@slow
@pytest.mark.verifies("config-keys")
def test_config_values_that_are_not_flashs(twin, oracle):
    changed = {"rope_theta": 5000, "compress_rope_theta": 40000, "rms_norm_eps": 0.01}
    written_with = ("--official-keys-only", "--seed=1", f"--config={json.dumps(changed)}")
    with twin(EAGER, written_with=written_with) as server:
        run = in_chunks(server, 0, 200)
    assert oracle.logit_error(server.checkpoint, run).worst < TOLERANCE


@slow
def test_stock_builds_flashs_shapes_from_the_official_keys(twin):
    """Stock's experts are 2,048 wide, like Flash's, and the checkpoint's are 64."""
    symptom = re.escape("length (2048) exceeds dimension size (64)")
    with pytest.raises(ServerExited, match=symptom), twin(EAGER, STOCK, ("--official-keys-only",)):
        pass


@slow
@pytest.mark.parametrize("variables", [PATCHED, STOCK], ids=["patched", "stock"])
def test_w8a8(twin, oracle, variables):
    with twin((*EAGER, *W8A8), variables, ("--w8a8",)) as server:
        error = oracle.logit_error(server.checkpoint, in_chunks(server, 128, 300, 5))
    if variables is PATCHED:
        assert error.worst < TOLERANCE
    else:
        assert error.median > 0.1


@slow
def test_w8a8_in_the_devices_own_precisions(image, checkpoint, oracle):
    """bf16 and the int8 indexer move single logits far, so only the typical row is held."""
    folder = checkpoint("--w8a8")
    with serve_on_twin(image, folder, (*EAGER, *W8A8, *mtp(1)), **PATCHED | FORK) as server:
        run = in_chunks(server, 512, 2200, new_tokens=20)
    assert oracle.logit_error(folder, run).median < 0.08
    assert run.accepted > 0


@slow
def test_quarot_writes_the_same_model(checkpoint, oracle):
    rotated = checkpoint("--quarot")
    assert oracle.ask("model_difference", checkpoint(), rotated).worst < TOLERANCE
    assert (rotated / "optional/quarot.safetensors").is_file()
