from dsv4_patch.cache.rc3.pool_sizes import Pools, balanced

ROWS = 128
# V4-Flash's, and what stock makes of 4 GiB.
BLOCK_BYTES = Pools(21 * ROWS * 1154, 20 * ROWS * 1024)
STOCK = Pools(1344, 42)


def memory(pools, block_bytes):
    return pools.fine * block_bytes.fine + pools.coarse * block_bytes.coarse


def test_a_few_sequences_cost_little_and_many_all_fit():
    few, many = (balanced(STOCK, BLOCK_BYTES, sequences, 256) for sequences in (16, 256))
    assert few.longest_request(ROWS) > STOCK.longest_request(ROWS)
    assert min(many) > 256


def test_any_pools_keep_their_memory_their_longest_request_and_most_of_their_tokens(rng):
    for _ in range(2000):
        coarse = rng.choice([1, 2, 3, rng.randrange(1, 50), rng.randrange(1, 2000)])
        stock, sequences = Pools(32 * coarse, coarse), rng.choice([1, 2, 16, 64, 1024])
        layers = rng.randrange(1, 21)
        block_bytes = Pools((layers + rng.randrange(2)) * ROWS * 1154, layers * ROWS * 1024)
        longest = rng.randrange(1, stock.fine)
        pools = balanced(stock, block_bytes, sequences, longest)
        assert memory(pools, block_bytes) <= memory(stock, block_bytes)
        assert pools.longest_request(ROWS) >= 0.85 * stock.longest_request(ROWS)
        if stock.longest_request(ROWS) >= longest * 4 * ROWS:
            assert pools.longest_request(ROWS) >= longest * 4 * ROWS
