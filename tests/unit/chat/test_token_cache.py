import tracemalloc
from array import array
from concurrent.futures import ThreadPoolExecutor

import pytest

from dsv4_patch.chat import PromptTokenizer, RequestError, Revision, encode, read_request
from dsv4_patch.chat.token_cache import TokenCache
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


class Counting(TokenCache):
    def remember(self, salt, tokenised):
        self.last_tokenised = list(tokenised)
        super().remember(salt, tokenised)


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
    cache = Counting()
    prompts = PromptTokenizer(tokenizer, cache)
    prompts.token_ids(prompt_of([user("High?")]), salt="a")
    following = prompt_of([user("High?"), assistant("Noon."), user("Low?")])
    prompts.token_ids(following, salt="a")
    assert cache.last_tokenised == ["Noon.", "Low?"]
    for salt in ("b", None):
        prompts.token_ids(following, salt=salt)
        assert cache.last_tokenised == ["High?", "Noon.", "Low?"]


def test_editing_the_ids_of_one_prompt_does_not_reach_the_next(tokenizer):
    prompts, prompt = PromptTokenizer(tokenizer), prompt_of([user("High?")])
    first = prompts.token_ids(prompt)
    expected = first.copy()
    first.clear()
    assert prompts.token_ids(prompt) == expected


def test_a_cached_text_still_counts_towards_the_limit(tokenizer):
    prompts, prompt = PromptTokenizer(tokenizer), prompt_of([user("tide " * 1000)])
    prompts.token_ids(prompt)
    with pytest.raises(RequestError, match="maximum context length of 100"):
        prompts.token_ids(prompt, limit=100)


def test_the_least_recently_used_text_goes_first():
    ids = array("I", [1])
    sizing = TokenCache()
    sizing.remember(None, {"a": ids, "b": ids})
    cache = TokenCache(sizing.bytes)
    cache.remember(None, {"a": ids, "b": ids})
    cache.recall(None, ["a"])
    cache.remember(None, {"c": ids, "far too long" * 100: ids})
    assert list(cache.recall(None, "abc")) == ["a", "c"]


@pytest.mark.parametrize("unit", ["a", "tide " * 200, "🌊" * 200])
def test_the_bound_is_on_real_memory(unit):
    tracemalloc.start()
    try:
        cache = TokenCache(200_000)
        for number in range(5_000):
            cache.remember(f"salt {number}", {f"{unit}{number}": array("I", range(len(unit)))})
        held, _ = tracemalloc.get_traced_memory()
    finally:
        tracemalloc.stop()
    assert cache.max_bytes / 4 < held <= cache.max_bytes
