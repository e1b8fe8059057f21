"""A model whose logits depend on the last token alone, and a plain reference of vllm's sampling."""

import json
import math
from collections import Counter, defaultdict
from contextlib import contextmanager
from functools import cache
from pathlib import Path
from random import Random
from tempfile import mkdtemp

from devkit.conversation import conversation
from devkit.models import FLASH_CACHES
from devkit.server import FORK
from support.launching import PATCHED

VOCABULARY = 2048
END, THINK, END_THINK = 1, 2, 3
LETTERS = b"abcdef"
# For a token, the likeliest after it and that one's logit. The other letters' are under 1.3.
_LIKELIEST = {
    **{ord(a): (ord(b), logit) for a, b, logit in (("a", "b", 2), ("b", "c", 4), ("c", "a", 5))},
    **{ord(a): (ord(b), logit) for a, b, logit in (("d", "e", 2), ("e", "f", 3), ("f", "d", 4))},
    **{ord(a): (ord(b), 9) for a, b in ("vw", "wx", "xy", "yz")},
    ord("z"): (END, 9),
    ord("t"): (THINK, 9),
    THINK: (END_THINK, 2),
    ord("!"): (ord("#"), 9),
    ord("#"): (ord("d"), 9),
}
# After this, the model's logits hold a NaN.
BEFORE_NAN = ord("#")
# After these, the drafter is wrong.
_MISDRAFTED = (ord("e"), BEFORE_NAN)
_KNOWN_TOKENS = 128
_CONFIG = FLASH_CACHES | {
    "vocab_size": VOCABULARY,
    "hidden_size": 1024,
    "num_hidden_layers": 4,
    "compress_ratios": [0, 0, 4, 128, 0],
}
_FLAGS = (
    *("--load-format", "dummy", "--enforce-eager", "--distributed-executor-backend", "mp"),
    *("--max-model-len", "512", "--max-num-seqs", "32", "--max-num-batched-tokens", "256"),
    *("--gpu-memory-utilization", "0.9"),
)


@cache
def logits_after(token):
    rng = Random(token)
    logits = [round(rng.uniform(-62, -60), 4) for _ in range(VOCABULARY)]
    for letter in LETTERS:
        logits[letter] = round(rng.uniform(-0.5, 1.3), 4)
    likeliest, logit = _LIKELIEST.get(token, (ord("a"), 2))
    logits[likeliest] = logit
    return logits


@cache
def logprobs_after(token):
    total = math.log(sum(map(math.exp, logits_after(token))))
    return [logit - total for logit in logits_after(token)]


def distribution(prompt, reply, options):
    """The next token's distribution. Options apply in the order that vllm documents."""
    raw = logits_after([*prompt, *reply][-1])
    bias = {int(token): value for token, value in options.get("logit_bias", {}).items()}
    # The other tokens are too unlikely ever to be sampled.
    likely = {*LETTERS, _LIKELIEST.get([*prompt, *reply][-1], LETTERS)[0], *bias}
    logits = {t: raw[t] + bias.get(t, 0) for t in options.get("allowed_token_ids", likely)}
    banned = {
        ord(word[-1])
        for word in options.get("bad_words", ())
        if bytes(reply).endswith(word[:-1].encode())
    }
    if len(reply) < options.get("min_tokens", 0):
        banned |= {END, *options.get("stop_token_ids", ())}
    logits = {token: logit for token, logit in logits.items() if token not in banned}
    for token, logit in logits.items():
        if token in prompt or token in reply:
            logit *= options.get("repetition_penalty", 1) ** (-1 if logit > 0 else 1)
        logit -= options.get("frequency_penalty", 0) * reply.count(token)
        logits[token] = logit - options.get("presence_penalty", 0) * (token in reply)
    ranked = sorted(logits, key=logits.get, reverse=True)
    if not (temperature := options.get("temperature", 1)):
        return {ranked[0]: 1}
    weights = {t: math.exp((logits[t] - logits[ranked[0]]) / temperature) for t in ranked}
    ranked = [token for token in ranked if weights[token] >= options.get("min_p", 0)]
    ranked = ranked[: options.get("top_k")]
    enough, kept = options.get("top_p", 1) * sum(map(weights.get, ranked)), {}
    for token in ranked:
        if sum(kept.values()) < enough:
            kept[token] = weights[token]
    return {token: weight / sum(kept.values()) for token, weight in kept.items()}


def deviation(samples):
    """Over pairs of tokens, the most standard deviations by which a count is off.

    A sample is a prompt, a reply and its options. An impossible token counts as infinite.
    """
    surplus, variance = Counter(), defaultdict(lambda: 1)
    for prompt, reply, options in samples:
        for index, token in enumerate(reply):
            expected = distribution(prompt, reply[:index], options)
            if token not in expected:
                return math.inf
            last = [*prompt, *reply[:index]][-1]
            for candidate, probability in expected.items():
                surplus[last, candidate] += (candidate == token) - probability
                variance[last, candidate] += probability * (1 - probability)
    return max((abs(surplus[pair]) / math.sqrt(variance[pair]) for pair in surplus), default=0)


class TableEngine:
    """Calls the methods of a dsv4_twin.sampling.engine.Engine in another process."""

    def __init__(self, process):
        self._process = process

    def __getattr__(self, method):
        return lambda *arguments: self._process.ask([method, *arguments])


@contextmanager
def table_engine(image, flags, variables=PATCHED):
    folder = Path(mkdtemp(prefix="table-", dir=image.folder))
    target = [list(logits_after(token)) for token in range(_KNOWN_TOKENS)]
    drafter = [logits_after(ord("d") if t in _MISDRAFTED else t) for t in range(_KNOWN_TOKENS)]
    target[BEFORE_NAN][7] = math.nan
    (folder / "tables.json").write_text(json.dumps({"target": target, "drafter": drafter}))
    (folder / "config.json").write_text(json.dumps(_CONFIG))
    in_process = {"VLLM_ENABLE_V1_MULTIPROCESSING": "0"}
    command = (image.python, "-m", "dsv4_twin.sampling", folder, *_FLAGS, *flags)
    with conversation(image, command, folder / "log", **FORK | in_process | variables) as process:
        yield TableEngine(process)
