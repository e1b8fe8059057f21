import tracemalloc
from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace
from unittest.mock import patch

import pytest

from dsv4_patch.chat import PromptTokenizer, RequestError, Revision, encode, read_request
from dsv4_patch.chat.protocol import THINK_CLOSE_ID
from dsv4_patch.chat.token_cache import TokenCache
from dsv4_patch.patches.frontend._writer import may_cache_tokens
from support.cases import assistant, user

# Their ends merge with whatever follows, and some spell markers.
WORDS = [
    "tide",
    " ",
    "\n",
    "\n\n",
    ".",
    "潮",
    "🌊",
    "1",
    "23",
    "<",
    ">",
    "<think>",
    "｜DSML｜",
    "<｜User｜>",
]


def prompt_of(messages, **options):
    return encode(read_request({"messages": messages, **options}), Revision.JULY)


def growing_chat(rng):
    def text():
        return "".join(rng.choices(WORDS, k=rng.randrange(1, 6)))

    messages = []
    for _ in range(25):
        messages.append(user(text()) if rng.random() < 0.6 else assistant(text(), reasoning=text()))
        yield prompt_of(messages, thinking=rng.random() < 0.5)


class Counting(PromptTokenizer):
    def tokenised(self, prompt, salt=None):
        """Returns the texts that missed the cache."""
        with patch.object(self.plain, "encode", wraps=self.plain.encode) as encode:
            self.token_ids(prompt, salt=salt)
        return [text for call in encode.call_args_list for text in call.args[0]]


@pytest.mark.parametrize("max_bytes", [2_000, 1 << 20], ids=["evicting", "roomy"])
def test_from_many_threads_cached_ids_equal_uncached_ones(tokenizer, rng, max_bytes):
    cache = TokenCache(max_bytes)
    cached, uncached = PromptTokenizer(tokenizer, cache), PromptTokenizer(tokenizer, TokenCache(0))
    prompts = [prompt for _ in range(8) for prompt in growing_chat(rng)]
    salts = rng.choices([None, "a", "b"], k=len(prompts))
    with ThreadPoolExecutor(8) as pool:
        found = list(
            pool.map(lambda prompt, salt: cached.token_ids(prompt, salt=salt), prompts, salts)
        )
    assert found == [uncached.token_ids(prompt) for prompt in prompts]
    assert 0 < cache.bytes <= max_bytes


def test_a_next_turn_tokenises_only_its_new_text_and_another_salt_everything(tokenizer):
    prompts = Counting(tokenizer)
    prompts.tokenised(prompt_of([user("High?")]), "a")
    following = prompt_of([user("High?"), assistant("Noon."), user("Low?")])
    assert prompts.tokenised(following, "a") == ["Noon.", "Low?"]
    for salt in ("b", None):
        assert prompts.tokenised(following, salt) == ["High?", "Noon.", "Low?"]


def test_a_text_is_hit_only_after_the_history_that_it_was_sent_with(tokenizer):
    prompts, secret = Counting(tokenizer), user("The wreck is at Brest.")
    prompts.tokenised(prompt_of([user("High?"), assistant("Noon."), secret]))
    for history in (
        [],
        [user("Low?"), assistant("Noon.")],
        [user("High?Noon."), assistant("")],
        [assistant("High?"), assistant("Noon.")],
    ):
        assert secret["content"] in prompts.tokenised(prompt_of([*history, secret]))


@pytest.mark.parametrize("blank", [" ", "\t"])
def test_a_run_of_blanks_that_panics_the_tokenizer_is_tokenised(tokenizer, prompt_tokenizer, blank):
    prompt = prompt_of([user(f"a{blank * 12_000_000}b")])
    ids = prompt_tokenizer.token_ids(prompt, limit=2_000_000)
    assert tokenizer.decode(ids, skip_special_tokens=False) == prompt.text


def test_editing_the_ids_of_one_prompt_does_not_reach_the_next(tokenizer):
    prompts, prompt = PromptTokenizer(tokenizer), prompt_of([user("High?")])
    first = prompts.token_ids(prompt)
    expected = first.copy()
    first.clear()
    assert prompts.token_ids(prompt) == expected


def test_a_cached_text_still_counts_towards_the_limit(tokenizer):
    prompts, prompt = PromptTokenizer(tokenizer), prompt_of([user("tide " * 1000)])
    prompts.token_ids(prompt)
    with pytest.raises(RequestError, match="more than 100 tokens"):
        prompts.token_ids(prompt, limit=100)


def test_the_least_recently_used_text_is_evicted_first():
    ids = (1,)
    sizing = TokenCache()
    sizing.remember({b"a": ids, b"b": ids})
    cache = TokenCache(sizing.bytes)
    cache.remember({b"a": ids, b"b": ids})
    cache.recall([b"a"])
    cache.remember({b"c": ids, b"far too long": ids * 1000})
    assert list(cache.recall([b"a", b"b", b"c"])) == [b"a", b"c"]


@pytest.mark.parametrize("tokens", [1, 1000])
def test_the_size_limit_holds_for_real_memory(tokens):
    tracemalloc.start()
    try:
        cache = TokenCache(200_000)
        for number in range(5_000):
            cache.remember({number.to_bytes(32, "big"): (0,) * tokens})
        held, _ = tracemalloc.get_traced_memory()
    finally:
        tracemalloc.stop()
    assert cache.max_bytes / 4 < held <= cache.max_bytes


@pytest.mark.parametrize(
    ("role", "expected"),
    [(None, False), ("kv_producer", False), ("kv_both", False), ("kv_consumer", True)],
)
def test_without_prefix_caching_only_a_decode_node_caches_tokens(role, expected):
    config = SimpleNamespace(
        cache_config=SimpleNamespace(enable_prefix_caching=False),
        kv_transfer_config=role and SimpleNamespace(kv_role=role),
    )
    assert may_cache_tokens(config) is expected


def test_the_prefix_cache_knows_the_token_that_ends_the_reasoning(tokenizer):
    assert tokenizer.id_to_token(THINK_CLOSE_ID) == "</think>"
