import pytest
from tokenizers import Tokenizer

from devkit.models import tokenizer_file
from dsv4_patch.chat import PromptTokenizer


@pytest.fixture(scope="session")
def tokenizer():
    return Tokenizer.from_file(str(tokenizer_file()))


@pytest.fixture(scope="session")
def prompt_tokenizer(tokenizer):
    return PromptTokenizer(tokenizer)
