from dsv4_patch.cache.layout import BLOCK_SIZE
from dsv4_patch.cache.rc3.pool_sizes import Pools, balanced

# V4-Flash's block sizes, and the block counts that stock makes from 4 GiB.
BLOCK_BYTES = Pools(21 * BLOCK_SIZE * 1154, 20 * BLOCK_SIZE * 1024)
STOCK = Pools(1344, 42)


def memory(pools, block_bytes):
    return pools.c4 * block_bytes.c4 + pools.c128 * block_bytes.c128


def test_a_few_sequences_cost_little_and_many_all_fit():
    few, many = (balanced(STOCK, BLOCK_BYTES, sequences, 256) for sequences in (16, 256))
    assert few.longest_request(BLOCK_SIZE) > STOCK.longest_request(BLOCK_SIZE)
    assert min(many) > 256


def test_any_pools_keep_their_memory_their_longest_request_and_most_of_their_tokens(rng):
    for _ in range(2000):
        c128 = rng.choice([1, 2, 3, rng.randrange(1, 50), rng.randrange(1, 2000)])
        stock, sequences = Pools(32 * c128, c128), rng.choice([1, 2, 16, 64, 1024])
        layers = rng.randrange(1, 21)
        block_bytes = Pools(
            (layers + rng.randrange(2)) * BLOCK_SIZE * 1154, layers * BLOCK_SIZE * 1024
        )
        longest = rng.randrange(1, stock.c4)
        pools = balanced(stock, block_bytes, sequences, longest)
        assert memory(pools, block_bytes) <= memory(stock, block_bytes)
        assert pools.longest_request(BLOCK_SIZE) >= 0.85 * stock.longest_request(BLOCK_SIZE)
        if stock.longest_request(BLOCK_SIZE) >= longest * 4 * BLOCK_SIZE:
            assert pools.longest_request(BLOCK_SIZE) >= longest * 4 * BLOCK_SIZE
