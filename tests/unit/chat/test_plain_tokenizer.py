"""fastokens must give the ids of `tokenizers`, in each version that an image has."""

import subprocess
import sys

import pytest

from devkit.cache import with_our_packages
from devkit.fastokens import NEWEST, OLDEST, fastokens_folder
from dsv4_patch.chat.plain_tokenizer import PlainTokenizer

# A process can load only one version.
COMPARISON = r"""
import os, sys
from random import Random
from tokenizers import Tokenizer
from devkit.models import tokenizer_file
from dsv4_patch.chat import PromptTokenizer, Revision, encode, read_request
from dsv4_patch.chat.protocol import MARKERS

tokenizer, rng = Tokenizer.from_file(str(tokenizer_file())), Random(0)
fast = PromptTokenizer(tokenizer)
if sys.argv[2] == "0.2.0":
    # Its threads would be missing in an engine that vllm forks next.
    assert len(os.listdir("/proc/self/task")) == 1
sys.modules["fastokens"] = None
slow = PromptTokenizer(tokenizer)
assert (fast.plain.library, slow.plain.library) == ("fastokens", "tokenizers")
controls = set(tokenizer.get_added_tokens_decoder())
words = [*MARKERS, *" \n\r\t\0\x1c\x85\xa0\u3000\u200b\u0301a1٣²潮ひ🌊.<_", "  ", "Zb", "'s", "23"]
texts = ["".join(rng.choices(words, k=rng.randrange(1, 40))) for _ in range(1500)]
texts += ["a  \u180e b", " " * 200_000 + "a"]
step = int(sys.argv[1])
points = [chr(each) for each in range(0, 0x110000, step) if not 0xD800 <= each < 0xE000]
for start in range(0, len(points), 64):
    texts.append("".join(f"a{each}b  {each}.{each}1" for each in points[start : start + 64]))
for text in texts:
    prompt = encode(read_request({"messages": [{"role": "user", "content": text}]}), Revision.JULY)
    ids = fast.token_ids(prompt)
    assert ids == slow.token_ids(prompt), ascii(text)
    assert controls.isdisjoint(ids[2:-2]), ascii(text)
"""


@pytest.mark.slow
@pytest.mark.parametrize("version", [OLDEST, NEWEST])
@pytest.mark.parametrize("step", [211, pytest.param(1, marks=pytest.mark.weekly)])
def test_fastokens_gives_the_same_ids(version, step):
    command = [sys.executable, "-c", COMPARISON, str(step), version]
    subprocess.run(command, env=with_our_packages(fastokens_folder(version)), check=True)


def test_equal_ids_are_one_object_so_that_the_cache_knows_its_size(tokenizer):
    plain = PlainTokenizer(tokenizer)
    first, second = map(plain.ids_of, plain.encode(["high tide", "low tide"]))
    assert first[-1] > 256
    assert first[-1] is second[-1]
