"""Cases for every field of SamplingParams, and a judge of any reply to one."""

import math
import re
from typing import NamedTuple

from support.table_model import (
    END,
    END_THINK,
    THINK,
    VOCABULARY,
    deviation,
    logprobs_after,
)

# A true sampler stays under this, except for about one seed in a million.
MOST_DEVIATIONS = 6
A, B, C, D, E, F = b"abcdef"


class Case(NamedTuple):
    options: dict
    prompt: bytes = b"d"
    copies: int = 1
    # Every server must refuse it.
    is_bad: bool = False
    # Some servers cannot hold it, and the others must serve it.
    is_extreme: bool = False

    def request(self):
        return list(self.prompt), {"temperature": 0, "max_tokens": 12} | self.options


def bad(**options):
    return Case(options, is_bad=True)


def extreme(**options):
    return Case(options, is_extreme=True)


def sampled(copies=3, **options):
    return Case({"temperature": 2} | options, copies=copies)


_THINKS = bytes([THINK])
_MANY_IDS = list(range(200, 1400))
_SPECIAL = {"skip_special_tokens": False}
CASES = {
    "n": [sampled(1, n=3, seed=5), bad(n=2000, temperature=1)],
    "presence_penalty": [Case({"presence_penalty": 2}), Case({"presence_penalty": -2})],
    "frequency_penalty": [Case({"frequency_penalty": 1.5, "max_tokens": 24})],
    "repetition_penalty": [
        Case({"repetition_penalty": 4}),
        bad(repetition_penalty=1e-44),
        bad(repetition_penalty=math.inf),
    ],
    "temperature": [sampled(6, temperature=0.1), bad(temperature=1e39), bad(temperature=math.nan)],
    "top_p": [sampled(top_p=0.5)],
    "top_k": [sampled(top_k=2), sampled(top_k=3, top_p=0.7), sampled(1, top_k=2**40)],
    "min_p": [sampled(min_p=0.6)],
    "seed": [sampled(1, seed=-(2**63)), bad(temperature=1, seed=2**63)],
    "stop": [Case({"stop": ["fde"]})],
    "stop_token_ids": [
        Case({"stop_token_ids": [D]}),
        bad(stop_token_ids=[VOCABULARY], min_tokens=1),
        bad(stop_token_ids=[-VOCABULARY - 1], min_tokens=1),
        extreme(stop_token_ids=_MANY_IDS[:128], min_tokens=2),
    ],
    "ignore_eos": [Case({}, b"v"), Case({"ignore_eos": True}, b"v")],
    "max_tokens": [Case({"max_tokens": 1}), bad(max_tokens=2**31)],
    "min_tokens": [
        # The model would end after four tokens.
        *(Case({"min_tokens": least}, b"v") for least in (2, 4, 5)),
        *(Case({"min_tokens": least, "stop_token_ids": [C]}, b"c") for least in (2, 5, 7, 9)),
        bad(min_tokens=2**29, max_tokens=2**29),
    ],
    "logprobs": [Case({"logprobs": 0}), sampled(1, logprobs=3, temperature=0.5, top_k=2)],
    "prompt_logprobs": [Case({"prompt_logprobs": 2}, b"abfd")],
    "prompt_logprob_token_ids": [Case({"prompt_logprob_token_ids": [[A, F]] * 3}, b"abfd")],
    "prompt_logprob_start": [Case({"prompt_logprobs": 1, "prompt_logprob_start": 2}, b"abfdce")],
    "logprob_token_ids": [
        Case({"logprob_token_ids": [A, 9], "logprobs": 2}),
        Case({"logprob_token_ids": [B]}),
        bad(logprob_token_ids=[VOCABULARY]),
    ],
    "flat_logprobs": [Case({"flat_logprobs": True, "logprobs": 1})],
    "detokenize": [Case({"detokenize": False})],
    "skip_special_tokens": [Case({}, b"t"), Case(_SPECIAL, b"t")],
    "spaces_between_special_tokens": [
        Case(_SPECIAL | {"spaces_between_special_tokens": False}, b"t")
    ],
    "include_stop_str_in_output": [Case({"stop": ["fd"], "include_stop_str_in_output": True})],
    "output_kind": [Case({"output_kind": kind}) for kind in ("DELTA", "FINAL_ONLY")],
    "stream_interval": [Case({"stream_interval": 6, "output_kind": "DELTA"})],
    "structured_outputs": [
        sampled(2, structured_outputs={"regex": "[a-c]{3}fed[ab]"})._replace(
            prompt=bytes([END_THINK])
        )
    ],
    "logit_bias": [
        Case({"logit_bias": {F: -100, C: 3}}),
        bad(logit_bias={VOCABULARY: 1}),
        bad(logit_bias={A: 1e39}),
        extreme(logit_bias=dict.fromkeys(_MANY_IDS, -1)),
    ],
    "allowed_token_ids": [
        Case({"allowed_token_ids": [A, B, E]}),
        bad(allowed_token_ids=[VOCABULARY]),
        bad(allowed_token_ids=[END], min_tokens=2),
        extreme(allowed_token_ids=[A, D, *_MANY_IDS]),
    ],
    "bad_words": [Case({"bad_words": ["f"]}), Case({"bad_words": ["efd", "bca", "ab"]})],
    "skip_reading_prefix_cache": [
        Case({"skip_reading_prefix_cache": True}),
        bad(skip_reading_prefix_cache=False, prompt_logprobs=1),
    ],
    "thinking_token_budget": [
        Case({"thinking_token_budget": 5, "max_tokens": 9}, _THINKS + b"d"),
        Case({"thinking_token_budget": 0, "max_tokens": 4}, b"d" + _THINKS),
        sampled(thinking_token_budget=7)._replace(prompt=_THINKS + b"a"),
        bad(thinking_token_budget=2**40),
        bad(thinking_token_budget=5, allowed_token_ids=[A]),
    ],
    "repetition_detection": [
        Case({"repetition_detection": {"max_pattern_size": 3, "min_count": 3}}),
        bad(repetition_detection={"max_pattern_size": 10**6, "min_count": 3}),
    ],
    "truncate_prompt_tokens": [Case({"truncate_prompt_tokens": 4})],
    "logits_processors": [bad(logits_processors=["mine"])],
    "trace_decode_token_ids": [bad(trace_decode_token_ids=[A, A])],
    "watermarking": [Case({"watermarking": False}), extreme(watermarking=True)],
    # These are for vllm's own use, or for features that are off. They must change nothing.
    "skip_clone": [Case({"skip_clone": True})],
    "output_text_buffer_length": [Case({"output_text_buffer_length": 3})],
    "extra_args": [Case({"extra_args": {"mine": [1]}})],
    "routed_experts_prompt_start": [Case({"routed_experts_prompt_start": 1}, b"ad")],
}


def choices_of(reply, options):
    """Returns each of a reply's choices in its final state."""
    choices = {}
    for piece in (choice for output in reply["outputs"] for choice in output["choices"]):
        if options.get("output_kind") == "DELTA" and (before := choices.get(piece["index"])):
            piece = piece | {name: before[name] + piece[name] for name in ("tokens", "text")}
        choices[piece["index"]] = piece
    return [choices[index] for index in sorted(choices)]


def judge(request, replies):
    """Asserts that the replies to copies of a request are what its options ask for."""
    prompt, options = request
    samples = []
    for reply in replies:
        choices = choices_of(reply, options)
        assert len({tuple(each["tokens"]) for each in choices}) == options.get("n", 1)
        _judge_outputs(prompt, options, reply["outputs"])
        for choice in choices:
            _judge_ending(options, choice)
            _judge_logprobs(prompt, options, choice)
            samples += _free_parts(prompt, options, choice["tokens"])
    assert deviation(samples) < MOST_DEVIATIONS, [bytes(tokens) for _, tokens, _ in samples]


def _free_parts(prompt, options, tokens):
    """What the model chose, where no grammar or budget chose for it."""
    if grammar := options.get("structured_outputs"):
        assert re.fullmatch(grammar["regex"].encode() + bytes([END]), bytes(tokens)), tokens
        return []
    if "thinking_token_budget" in options:
        end = options["thinking_token_budget"] - len(prompt[prompt.index(THINK) + 1 :])
        assert tokens[end] == END_THINK, tokens
        return [(prompt, tokens[:end], options), ([END_THINK], tokens[end + 1 :], options)]
    return [(prompt, tokens, options)]


def _judge_outputs(prompt, options, outputs):
    if options.get("output_kind") == "FINAL_ONLY":
        assert len(outputs) == 1
    for output in outputs[1:-1] if "stream_interval" in options else ():
        assert len(output["choices"][0]["tokens"]) >= options["stream_interval"]
    if "prompt_logprobs" in options:
        first = options.get("prompt_logprob_start", 0) + 1
        tops = [top for top in outputs[-1]["prompt_logprobs"] if top]
        for last, token, top in zip(prompt[first - 1 : -1], prompt[first:], tops, strict=True):
            _judge_top(last, {token, *_likeliest(last, options["prompt_logprobs"])}, top)
    if chosen := options.get("prompt_logprob_token_ids"):
        found = outputs[-1]["chosen_prompt_logprobs"]
        for last, tokens, logprobs in zip(prompt[:-1], chosen, found, strict=True):
            _judge_top(last, set(tokens), list(zip(tokens, logprobs, strict=True)))


def _judge_ending(options, choice):
    tokens = choice["tokens"]
    stops = {*options.get("stop_token_ids", ()), *(() if options.get("ignore_eos") else [END])}
    assert stops.isdisjoint(tokens[:-1]), tokens
    names = {THINK: "<think>", END_THINK: "</think>"}
    is_shown = not options.get("skip_special_tokens", True)
    spoken = tokens[:-1] if tokens[-1] in stops else tokens
    text = "".join(chr(t) if t > END_THINK else names.get(t, "") * is_shown for t in spoken)
    if "stop" in options:
        before, stop, _ = text.partition(options["stop"][0])
        text = before + stop * options.get("include_stop_str_in_output", False)
        assert stop
        assert choice["finish_reason"] == "stop"
    elif "repetition_detection" in options:
        assert (choice["finish_reason"], tokens) == ("repetition", tokens[:3] * 3)
    elif tokens[-1] in stops:
        assert choice["finish_reason"] == "stop"
    else:
        assert (choice["finish_reason"], len(tokens)) == ("length", options["max_tokens"])
    assert choice["text"] == (text if options.get("detokenize", True) else "")


def _judge_logprobs(prompt, options, choice):
    tokens, chosen = choice["tokens"], options.get("logprob_token_ids")
    if "logprobs" not in options and not chosen:
        assert choice["logprobs"] is None
        return
    for last, token, top in zip(
        [prompt[-1], *tokens[:-1]], tokens, choice["logprobs"], strict=True
    ):
        _judge_top(last, {token, *(chosen or _likeliest(last, options["logprobs"]))}, top)


def _likeliest(last, count):
    return sorted(range(VOCABULARY), key=logprobs_after(last).__getitem__, reverse=True)[:count]


def _judge_top(last, tokens, top):
    assert {token for token, _ in top} == tokens, top
    assert all(abs(logprob - logprobs_after(last)[token]) < 1e-3 for token, logprob in top), top


def walk(engine):
    """Sends each case beside a plain request. Returns the refused fields, and the faults."""
    fields, refused, faults, served = engine.fields(), set(), {}, []
    assert set(fields) <= set(CASES), "a field has no case"
    plain = Case({"max_tokens": 14}, b"a").request()
    for field in fields:
        cases = CASES[field]
        requests = [case.request() for case in cases for _ in range(case.copies)]
        neighbour, *replies = engine.generate([plain, *requests])
        _note_fault(faults, f"a request beside {field}", plain, [neighbour])
        for case in cases:
            own, replies = replies[: case.copies], replies[case.copies :]
            label, refusal = f"{case.options}"[:90], own[0]["refusal"]
            if not refusal and case.is_bad:
                faults[label] = "it was not refused"
            elif not refusal:
                _note_fault(faults, label, case.request(), own)
                served.append(case.request())
            elif not re.search(field.replace("_", "[_ ]").removesuffix("s"), refusal):
                faults[label] = f"the refusal does not name the field: {refusal}"
            elif not (case.is_bad or case.is_extreme):
                refused.add(field)
    for request, reply in zip(served, engine.generate(served), strict=True):
        _note_fault(faults, f"among all the others, {request[1]}"[:150], request, [reply])
    return refused, faults


def _note_fault(faults, label, request, replies):
    try:
        judge(request, replies)
    except (AssertionError, IndexError, TypeError, ValueError) as error:
        faults[label] = repr(error)[:300]
