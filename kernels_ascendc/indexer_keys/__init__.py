"""Applies the Hadamard transform to the indexer's new keys, and stores them as int8."""
