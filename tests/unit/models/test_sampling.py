from dsv4_patch.models.sampling import seed_at


def test_the_choices_of_a_request_share_no_seed():
    """vllm gives them consecutive seeds, and the NPU's generator takes 63 bits."""
    seeds = {seed_at(seed, position) for seed in range(-20, 20) for position in range(200)}
    assert len(seeds) == 40 * 200
    assert all(0 <= seed < 2**63 for seed in seeds)
