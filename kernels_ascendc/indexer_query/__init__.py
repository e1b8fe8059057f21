"""Applies RoPE and the Hadamard transform to the indexer's queries, and quantises them to int8."""
