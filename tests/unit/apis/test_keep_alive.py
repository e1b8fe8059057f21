"""When keep-alives are sent. Time here is the event loop's, and passes only while all is asleep."""

import asyncio
from types import SimpleNamespace

import pytest

from dsv4_patch.apis import keep_alive
from dsv4_patch.apis.keep_alive import ChatKeepAlive, with_keep_alives

COMMENT, TOKEN = b": keep-alive\n\n", b'data: {"id":"own"}\n\n'


class SimulatedLoop(asyncio.SelectorEventLoop):
    def __init__(self):
        super().__init__()
        self.now, self.tasks_made = 0.0, 0
        self._selector.select = self._sleep

    def time(self):
        return self.now

    def create_task(self, *args, **kwargs):
        self.tasks_made += 1
        return super().create_task(*args, **kwargs)

    def _sleep(self, seconds):
        self.now += seconds
        return []


@pytest.fixture
def loop(monkeypatch):
    loop = SimulatedLoop()
    monkeypatch.setattr(keep_alive, "time", SimpleNamespace(monotonic=loop.time, time=loop.time))
    yield loop
    loop.close()


def run(loop, steps, content_type=b"text/event-stream; charset=utf-8", patience=None):
    """Serves the steps, each a chunk or a pause. Returns what else was sent, and when."""
    added = []

    async def app(scope, receive, send):
        await send({"type": "http.response.start", "headers": [(b"content-type", content_type)]})
        for step in steps:
            is_chunk = isinstance(step, bytes)
            await (send({"body": step, "more_body": True}) if is_chunk else asyncio.sleep(step))
        await send({"body": b""})
        await asyncio.sleep(99)

    async def send(message):
        if message.get("type") == "http.response.body":
            added.append((loop.now, message["body"]))

    async def serve():
        serving = with_keep_alives(app, lambda _: ChatKeepAlive("id", "v4"))({}, None, send)
        await asyncio.gather(asyncio.wait_for(serving, patience), return_exceptions=True)
        await asyncio.sleep(99)
        assert asyncio.all_tasks() == {asyncio.current_task()}

    loop.run_until_complete(serve())
    return added


def test_each_silence_gets_a_comment_every_ten_seconds(loop):
    assert run(loop, [25, TOKEN, 8, TOKEN, 11]) == [(10, COMMENT), (20, COMMENT), (43, COMMENT)]


def test_a_busy_stream_gets_nothing_and_needs_no_task_for_a_chunk(loop):
    assert run(loop, [TOKEN, 1] * 500) == []
    assert loop.tasks_made < 5


def test_an_event_comes_every_two_minutes_even_if_vllm_sends_comments(loop):
    added = run(loop, [TOKEN, *[7, COMMENT] * 36])
    events = [(when, text) for when, text in added if text != COMMENT]
    assert [when for when, _ in events] == [120, 240]
    assert all(text.startswith(b'data: {"id":"own",') for _, text in events)


def test_a_whole_reply_gets_nothing(loop):
    assert run(loop, [50, b"{}"], content_type=b"application/json") == []


def test_nothing_outlives_a_request_that_is_cancelled(loop):
    assert run(loop, [1000], patience=15) == [(10, COMMENT)]
