import pytest

from dsv4_patch.models.deepseek_v4.drafter_weights import preferring_own_heads, with_missing_copies

COPIES = {"head.weight": "mtp.0.head.weight", "embed.weight": "mtp.0.emb.tok_emb.weight"}


@pytest.mark.parametrize("step", [1, -1], ids=["target first", "drafter first"])
def test_only_a_missing_copy_is_taken_from_the_target(step):
    weights = [("head.weight", 1), ("embed.weight", 2), ("mtp.0.head.weight", 3)][::step]
    assert list(with_missing_copies(weights, COPIES)) == [*weights, ("mtp.0.emb.tok_emb.weight", 2)]


def test_the_targets_head_never_follows_the_drafters_own():
    own, targets = ("mtp.2.head.weight", 1), ("head.weight", 2)
    assert list(preferring_own_heads([own, targets])) == [own]
    assert list(preferring_own_heads([targets, own])) == [targets, own]


def test_a_drafter_gets_the_targets_weight_where_it_has_none():
    weights = [("mtp.2.head.weight", 1), ("embed.weight", 2), ("hc_head_fn", 3)]
    assert list(preferring_own_heads(weights)) == weights
