"""Random schedules through `NgramIds`, against the scalar hash at the published sizes."""

from random import Random
from types import SimpleNamespace

import torch

from dsv4_patch.models.longcat.ngram_ids import NgramIds, Span
from dsv4_twin.device import OnTheCpu
from dsv4_twin.longcat.hashing import ids_at, table_sizes

EOS, VOCABULARY = 2, 131072


def text(rng, length):
    return [
        rng.choice((EOS, 0, VOCABULARY - 1, *rng.sample(range(VOCABULARY), 4)))
        for _ in range(length)
    ]


def check(rng):
    config = {"vocab_size": VOCABULARY, "ngram_vocab_size_ratio": 78, "eos_token_id": EOS}
    config |= {"emb_neighbor_num": rng.randint(2, 5), "emb_split_num": rng.randint(1, 4)}
    state = NgramIds(SimpleNamespace(**config), 64, torch.device("cpu"))
    offsets = torch.tensor([0, *table_sizes(config)[:-1]]).cumsum(0)
    address, accepted, last_step = state.ids.data_ptr(), {name: [] for name in "abcde"}, set()
    for _ in range(60):
        spans, tokens, positions, expected = [], [], [], []
        for name in rng.sample("abcde", rng.randint(1, 5)):
            event = rng.choice(("goes on", "goes on", "goes on", "is new", "is rewound"))
            if event == "is new":
                # With a prefix hit, or back from preemption.
                accepted[name] = text(rng, rng.randint(0, 9))
            elif event == "is rewound":
                del accepted[name][rng.randint(0, len(accepted[name])) :]
            start, new = len(accepted[name]), text(rng, rng.randint(1, 6))
            # With async scheduling the host has only placeholders.
            is_unseen = event == "goes on" and name in last_step
            history = [-1] * (start + 2) if is_unseen else list(accepted[name])
            spans.append(Span(name, len(new), history, continues=event != "is new"))
            tokens += new
            positions += range(start, start + len(new))
            expected += (ids_at(config, accepted[name] + new, start + n) for n in range(len(new)))
            # The others were drafts.
            accepted[name] += new[: rng.randint(1, len(new))]
        state.update(spans, torch.tensor([*tokens, -1]).int(), torch.tensor([*positions, 0]))
        assert (state.ids[: len(tokens)] - offsets).tolist() == expected
        last_step = {span.request for span in spans}
    assert state.ids.data_ptr() == address
    # A meta tensor has no values, so whatever waited for one would raise.
    state = NgramIds(SimpleNamespace(**config), 64, torch.device("meta"))
    for _ in range(2):
        state.update(spans, *torch.empty(2, 64, dtype=torch.int64, device="meta"))


with OnTheCpu():
    for seed in range(12):
        check(Random(seed))
print("all agree")
