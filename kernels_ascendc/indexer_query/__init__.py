"""The indexer's queries: RoPE, the Hadamard rotation, and int8 codes with a scale a head."""
