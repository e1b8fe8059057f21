"""The indexer's new keys: the Hadamard rotation, int8 codes and a scale, and both writes."""
