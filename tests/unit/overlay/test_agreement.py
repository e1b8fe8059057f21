import pytest

from dsv4_patch.overlay.agreement import disagreement


@pytest.mark.parametrize(
    ("second", "said"),
    [
        (
            "1f a c",
            "rank 0 and rank 1 have different patches: only rank 0 has b; only rank 1 has c.",
        ),
        ("2e a b", "rank 0 and rank 1 have different builds"),
        (None, "rank 1 runs without the overlay"),
    ],
)
def test_a_difference_is_named(second, said):
    assert disagreement({"rank 0": "1f a b", "rank 1": second, "rank 2": "1f a b"}).startswith(said)


def test_equal_ranks_agree():
    assert disagreement({"rank 0": "1f a b", "rank 1": "1f a b"}) is None
