"""Computes Meituan's n-gram hash for one position at a time, in Python integers."""


def table_sizes(config):
    tables = config["emb_split_num"] * (config["emb_neighbor_num"] - 1)
    rows = config["ngram_vocab_size_ratio"] * config["vocab_size"]
    return [rows + 2 * table + 1 for table in range(tables)]


def ids_at(config, tokens, position):
    """Returns the token's index into each n-gram table."""
    recent = [tokens[position]]
    for earlier in range(position - 1, max(position - config["emb_neighbor_num"], -1), -1):
        if tokens[earlier] == config["eos_token_id"]:
            break
        recent.append(tokens[earlier])
    return [
        sum(
            token * config["vocab_size"] ** distance
            for distance, token in enumerate(recent[: 2 + table // config["emb_split_num"]])
        )
        % size
        for table, size in enumerate(table_sizes(config))
    ]
