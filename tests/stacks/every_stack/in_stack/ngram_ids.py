"""Checks `NgramIds` at the published sizes.

First `NgramIds` and our scalar hash must both give the ids that Meituan's own code gave. Then
`NgramIds` must agree with the scalar hash under random schedules.
"""

import json
from pathlib import Path
from random import Random
from types import SimpleNamespace

import torch

from dsv4_patch.models.longcat.ngram_ids import NgramIds, RequestTokens
from dsv4_twin.device import OnTheCpu
from dsv4_twin.longcat.hashing import ids_at, table_sizes

EOS, VOCABULARY = 2, 131072


def offsets_of(config):
    return torch.tensor([0, *table_sizes(config)[:-1]]).cumsum(0)


def text(rng, length):
    return [
        rng.choice((EOS, 0, VOCABULARY - 1, *rng.sample(range(VOCABULARY), 4)))
        for _ in range(length)
    ]


def check_meituans_vectors():
    vectors = json.loads(Path(__file__).with_name("ngram_vectors.json").read_text())
    config, positions = vectors["config"], vectors["positions"]
    tokens, expected = ([each[key] for each in positions] for key in ("token", "ids"))
    assert table_sizes(config) == vectors["table_sizes"]
    assert [ids_at(config, tokens, position) for position in range(len(tokens))] == expected
    state = NgramIds(SimpleNamespace(**config), len(tokens), torch.device("cpu"))
    request = RequestTokens("a", len(tokens), history=[], continues=False)
    state.update([request], torch.tensor(tokens), torch.arange(len(tokens)))
    assert (state.buffer - offsets_of(config)).tolist() == expected


def check_random_schedule(rng):
    config = {"vocab_size": VOCABULARY, "ngram_vocab_size_ratio": 78, "eos_token_id": EOS}
    config |= {"emb_neighbor_num": rng.randint(2, 5), "emb_split_num": rng.randint(1, 4)}
    state = NgramIds(SimpleNamespace(**config), 64, torch.device("cpu"))
    offsets = offsets_of(config)
    address, accepted, last_step = state.buffer.data_ptr(), {name: [] for name in "abcde"}, set()
    for _ in range(60):
        requests, tokens, positions, expected = [], [], [], []
        for name in rng.sample("abcde", rng.randint(1, 5)):
            event = rng.choice(("goes on", "goes on", "goes on", "is new", "is rewound"))
            if event == "is new":
                # It may start after a prefix hit, or resume after preemption.
                accepted[name] = text(rng, rng.randint(0, 9))
            elif event == "is rewound":
                del accepted[name][rng.randint(0, len(accepted[name])) :]
            start, new = len(accepted[name]), text(rng, rng.randint(1, 6))
            # With async scheduling the host has only placeholders.
            is_unseen = event == "goes on" and name in last_step
            history = [-1] * (start + 2) if is_unseen else list(accepted[name])
            requests.append(RequestTokens(name, len(new), history, continues=event != "is new"))
            tokens += new
            positions += range(start, start + len(new))
            expected += (ids_at(config, accepted[name] + new, start + n) for n in range(len(new)))
            # The others were rejected draft tokens.
            accepted[name] += new[: rng.randint(1, len(new))]
        state.update(requests, torch.tensor([*tokens, -1]).int(), torch.tensor([*positions, 0]))
        assert (state.buffer[: len(tokens)] - offsets).tolist() == expected
        last_step = {each.request_id for each in requests}
    assert state.buffer.data_ptr() == address
    # A meta tensor has no values, so any code that waited for the device would raise.
    state = NgramIds(SimpleNamespace(**config), 64, torch.device("meta"))
    for _ in range(2):
        state.update(requests, *torch.empty(2, 64, dtype=torch.int64, device="meta"))


with OnTheCpu():
    check_meituans_vectors()
    for seed in range(12):
        check_random_schedule(Random(seed))
print("all agree")
