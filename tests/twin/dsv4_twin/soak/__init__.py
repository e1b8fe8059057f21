"""The real engine core, scheduler and KV managers under seeded traffic, with a ledger for a cache.

No number is computed. Each row that a step would write is stamped with its whole prefix, and each
row that a kernel would read must bear the stamp of the reader's own.
"""
