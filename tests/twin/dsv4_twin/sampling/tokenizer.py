"""Writes a byte-level tokenizer in which a printable character's id is its code point."""

import json

from tokenizers import AddedToken, Tokenizer, decoders, models, pre_tokenizers

_MARKERS = (
    "<｜begin▁of▁sentence｜>",
    "<｜end▁of▁sentence｜>",
    "<think>",
    "</think>",
    "<｜User｜>",
    "<｜Assistant｜>",
    "｜DSML｜",
)


def write_tokenizer(folder, size):
    characters = {ord(each): each for each in pre_tokenizers.ByteLevel.alphabet()}
    tokens = (
        {number: f"~{number}" for number in range(size)} | characters | dict(enumerate(_MARKERS))
    )
    tokenizer = Tokenizer(models.BPE({token: number for number, token in tokens.items()}, []))
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.decoder = decoders.ByteLevel()
    tokenizer.add_special_tokens([AddedToken(each, special=True) for each in _MARKERS])
    tokenizer.save(str(folder / "tokenizer.json"))
    config = {"tokenizer_class": "PreTrainedTokenizerFast"}
    config |= {"bos_token": _MARKERS[0], "eos_token": _MARKERS[1]}
    (folder / "tokenizer_config.json").write_text(json.dumps(config))
