"""Reads a trace of Claude Code's chats in kv-cache-tester's format, or one in Mooncake's.

A trace is a JSON Lines or JSON file, which may be gzipped, or a folder of those.
"""

import gzip
import json
import re
import zlib
from collections import defaultdict
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from devkit.bench.routing.traffic import Request, Text, Traffic, new_label

_MOONCAKE_BLOCK = 512
_CONTEXT = 1 << 20
_LARGEST_NUMBER = 1e18
# A chat that rests for hours would only keep another one from beginning.
_LONGEST_WAIT = 60
_SPACE = re.compile(r"\s*")

# The labels of the runs of block ids, by a run's first id, its position and the label before it.
_Labels = defaultdict[tuple[int, int, int], int]


class BadTrace(Exception):
    """The file cannot be replayed."""


def read_trace(path: Path) -> tuple[Traffic, int]:
    """Also returns how many requests it has left out, because V4's context is too short."""
    chats: list[list[Request]] = []
    shared, is_timed = _Labels(new_label), None
    files = sorted(path.glob("*.json*")) if path.is_dir() else [path]
    for place, record in (each for file in files for each in _records(file)):
        try:
            if not isinstance(record, dict) or not record.keys() & {"requests", "hash_ids"}:
                raise BadTrace("expected a chat with `requests`, or a request with `hash_ids`")
            if is_timed == ("requests" in record):
                raise BadTrace("the file mixes chats with Mooncake's requests")
            if is_timed := "requests" not in record:
                chats.append([_mooncake_request(record, shared)])
            else:
                labels = shared if record.get("hash_id_scope") == "global" else _Labels(new_label)
                chats.append(list(_chat(record, _count(record, "block_size", 1), labels)))
        except BadTrace as error:
            raise BadTrace(f"{place}: {error}") from None
    total = sum(map(len, chats))
    fitting = ([each for each in chat if each.text.length < _CONTEXT] for chat in chats)
    if not (chats := list(filter(None, fitting))):
        raise BadTrace(f"{path} has no request of 1 to {_CONTEXT:,} tokens")
    if is_timed:
        chats.sort(key=lambda chat: chat[0].wait)
    return Traffic(chats, bool(is_timed)), total - sum(map(len, chats))


def _records(path: Path) -> Iterator[tuple[str, Any]]:
    """Yields each JSON value with its file and line. An array stands for its items."""
    try:
        data = path.read_bytes()
        if path.suffix == ".gz":
            data = gzip.decompress(data)
        text = data.decode(json.detect_encoding(data))
        decoder, end, line, counted = json.JSONDecoder(parse_float=_whole_as_int), 0, 1, 0
        while (space := _SPACE.match(text, end)) and (start := space.end()) < len(text):
            line, counted = line + text.count("\n", counted, start), start
            value, end = decoder.raw_decode(text, start)
            for each in value if isinstance(value, list) else [value]:
                yield f"{path}, line {line}", each
    except UnicodeDecodeError:
        raise BadTrace(f"{path} is not text in UTF-8. If it is compressed, unpack it") from None
    except json.JSONDecodeError as error:
        raise BadTrace(f"{path}, line {error.lineno}: not JSON: {error.msg}") from None
    except (OSError, EOFError, zlib.error, RecursionError, ValueError) as error:
        raise BadTrace(f"cannot read {path}: {getattr(error, 'strerror', None) or error}") from None


def _whole_as_int(text: str) -> float:
    """pandas and spreadsheets write 5 as 5.0."""
    return int(value) if (value := float(text)).is_integer() else value


def _mooncake_request(record: dict[str, Any], labels: _Labels) -> Request:
    length = _count(record, "input_length", 1)
    known = _blocks(record, _MOONCAKE_BLOCK, labels)
    if abs(known.length - length) >= _MOONCAKE_BLOCK:
        ids = known.length // _MOONCAKE_BLOCK
        raise BadTrace(f"{ids} block ids for {length} tokens; expected one for each 512 tokens")
    prompt = _filled(known, length)
    reply = max(1, _count(record, "output_length"))
    return Request(prompt.with_new(reply), length, _number(record, "timestamp") / 1000)


def _chat(chat: dict[str, Any], block_size: int, labels: _Labels) -> Iterator[Request]:
    """Yields a chat's requests. Those of a nested agent come where the chat waits for it."""
    entries = chat["requests"]
    if not isinstance(entries, list) or not all(isinstance(each, dict) for each in entries):
        raise BadTrace("`requests` must be a list of objects")
    prompts = [_blocks(each, block_size, labels) for each in entries if "requests" not in each]
    with_next = zip(prompts, [*prompts[1:], Text()], strict=False)
    for entry in entries:
        if "requests" in entry:
            yield from _chat(entry, block_size, labels)
            continue
        known, following = next(with_next)
        # A trace records a request that failed as one with no tokens.
        if not (length := _count(entry, "in")):
            continue
        # The trace has only whole blocks of prompts. If the next prompt goes on from this one,
        # it is taken to hold the rest of this one, and the reply.
        if following.cut(known.length) == known:
            known = following
        wait = 0 if entry.get("think_time") is None else _number(entry, "think_time")
        text = _filled(known, length + max(1, _count(entry, "out")))
        yield Request(text, length, min(max(0, wait), _LONGEST_WAIT))


def _filled(text: Text, length: int) -> Text:
    return text.cut(length).with_new(length - text.length)


def _blocks(record: dict[str, Any], block_size: int, labels: _Labels) -> Text:
    """Makes one part of each run of consecutive block ids."""
    parts: list[tuple[int, int]] = []
    label, end, next_id = 0, 0, None
    for first, blocks in _runs(record):
        if first == next_id:
            parts.pop()
        else:
            label = labels[first, end, label]
        end, next_id = end + blocks * block_size, first + blocks
        parts.append((label, end))
    return Text(parts)


def _runs(record: dict[str, Any]) -> list[list[int]]:
    if "hash_runs" not in record:
        ids = record.get("hash_ids")
        if isinstance(ids, list) and all(type(each) is int for each in ids):
            return [[each, 1] for each in ids]
        raise BadTrace("a request needs `hash_ids`, a list of integers, or `hash_runs`")
    runs = record["hash_runs"]
    if isinstance(runs, list) and all(map(_is_run, runs)):
        return runs
    raise BadTrace("`hash_runs` must be a list of [first id, count]")


def _is_run(run: object) -> bool:
    return isinstance(run, list) and [*map(type, run)] == [int, int] and run[1] > 0


def _number(record: dict[str, Any], key: str) -> float:
    if key not in record:
        raise BadTrace(f"`{key}` is missing")
    if type(value := record[key]) not in (int, float) or not abs(value) < _LARGEST_NUMBER:
        raise BadTrace(f"`{key}` must be a number, not {json.dumps(value)[:40]}")
    return float(value)


def _count(record: dict[str, Any], key: str, least: int = 0) -> int:
    if (value := _number(record, key)) < least or not value.is_integer():
        raise BadTrace(f"`{key}` must be a whole number of at least {least}, not {value:g}")
    return int(value)
