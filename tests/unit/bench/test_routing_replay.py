"""The trace reader and the replay behind `scripts/bench routing`."""

import gzip
import json

import pytest

from devkit.bench.routing.rows import Row, replay_row, trace_rows
from devkit.bench.routing.traces import BadTrace, read_trace
from devkit.bench.routing.traffic import Traffic, agents, one_turn_chats


def turn(prompt, first_id=1):
    ids = list(range(first_id, first_id + prompt // 64))
    return {"in": prompt, "out": 100, "think_time": 2.0, "hash_ids": ids}


# The second prompt goes on from the first and its reply. The nested agent shares nothing.
CHAT = {"block_size": 64, "requests": [turn(640), {"requests": [turn(128, 99)]}, turn(1280)]}
CHATS_IDEAL = 640 + 128 + (1280 - 739)
LINES = f"{json.dumps(CHAT)}\n" * 2
TIMED = {"timestamp": 5, "input_length": 1000, "output_length": 9, "hash_ids": [0, 1]}


def read(tmp_path, content, name="trace.jsonl"):
    (tmp_path / name).write_bytes(content.encode() if isinstance(content, str) else content)
    return read_trace(tmp_path / name)


@pytest.mark.parametrize(
    ("content", "name"),
    [
        (LINES, "a.jsonl"),
        (LINES.replace("\n", "\r\n\r\n").encode("utf-8-sig"), "a.jsonl"),
        (LINES.strip().encode("utf-16"), "a.txt"),
        (json.dumps([CHAT, CHAT], indent=2), "a.json"),
        (json.dumps(json.loads(json.dumps([CHAT, CHAT]), parse_int=float)), "a.jsonl"),
        (LINES.replace(json.dumps(turn(640))[-44:], '"hash_runs": [[1, 4], [5, 6]]}'), "a.jsonl"),
        (gzip.compress(LINES.encode()), "a.jsonl.gz"),
    ],
    ids=["plain", "windows", "utf-16", "array", "floats", "runs", "gzip"],
)
def test_a_trace_reads_the_same_however_it_was_saved(tmp_path, content, name):
    traffic, left_out = read(tmp_path, content, name)
    assert [[each.prompt_length for each in chat] for chat in traffic.chats] == [
        [640, 128, 1280]
    ] * 2
    assert (traffic.ideal(), left_out) == (2 * CHATS_IDEAL, 0)


def test_a_folder_has_a_file_for_each_chat(tmp_path):
    for name in ("a.json", "b.json", "README.md"):
        (tmp_path / name).write_text(json.dumps(CHAT, indent=1))
    assert read_trace(tmp_path)[0].ideal() == 2 * CHATS_IDEAL


def test_mooncakes_ids_are_shared_by_all_requests_in_any_order(tmp_path):
    earlier = TIMED | {"timestamp": 0, "hash_ids": [0, 2]}
    too_long = TIMED | {"output_length": 1 << 20}
    traffic, left_out = read(tmp_path, json.dumps([TIMED, earlier, too_long]))
    assert [chat[0].wait for chat in traffic.chats] == [0, 0.005]
    assert (traffic.ideal(), left_out) == (2000 - 512, 1)


@pytest.mark.parametrize(
    ("content", "said"),
    [
        ("", "has no request"),
        (LINES[:-9], "line 2: not JSON"),
        ("timestamp,input_length\n0,5\n", "line 1: not JSON"),
        (gzip.compress(LINES.encode(), mtime=0), "If it is compressed"),
        ("[" * 100_000, "cannot read"),
        ('{"messages": []}', "expected a chat with `requests`"),
        (LINES + json.dumps(TIMED), "line 3: the file mixes"),
        (LINES.replace('"in": 640', '"in": "640"'), '`in` must be a number, not "640"'),
        (LINES.replace('"in": 640', '"in": NaN'), "`in` must be a number"),
        (LINES.replace('"in": 640', '"in": 1' + "0" * 400), "`in` must be a number"),
        (LINES.replace('"out": 100', '"out": -1'), "`out` must be a whole number"),
        (LINES.replace('"block_size": 64, ', ""), "`block_size` is missing"),
        (LINES.replace("hash_ids", "ids"), "needs `hash_ids`"),
        (json.dumps(TIMED | {"hash_ids": list(range(63))}), "63 block ids for 1000 tokens"),
    ],
    ids=lambda each: ascii(each[:20]),
)
def test_a_bad_trace_gets_an_error_that_names_the_cause(tmp_path, content, said):
    with pytest.raises(BadTrace, match=said):
        read(tmp_path, content)


def test_a_missing_trace(tmp_path):
    with pytest.raises(BadTrace, match="No such file"):
        read_trace(tmp_path / "none.jsonl")


def test_copies_of_a_short_trace_do_not_hit_one_another(tmp_path):
    traffic = read(tmp_path, LINES)[0].repeated(5)
    assert (len(traffic.chats), traffic.ideal()) == (6, 6 * CHATS_IDEAL)


def row(name, traffic):
    (setup,) = (each.setup for each in trace_rows(agents(1)) if each.name == name)
    return replay_row(Row(name, "", traffic, setup._replace(gib=4)))


@pytest.mark.parametrize("name", ["dp4", "prefill_dp4", "pool_dp4"])
def test_routing_brings_chats_near_the_ideal(name):
    result = row(name, Traffic([chat[:10] for chat in agents(16).chats]))
    # A prefill node must compute each reply's 300 tokens again.
    assert 1 <= result["overlay"] < (1.7 if name == "prefill_dp4" else 1.3) < 3 < result["stock"]


@pytest.mark.parametrize("system", [0, 20_000])
def test_one_turn_chats_are_balanced_as_on_stock(system):
    result = row("dp4", one_turn_chats(system, per_second=4, requests=400))
    assert result["imbalance"] < 1.05 * result["stock_imbalance"]
