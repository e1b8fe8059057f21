"""Outputs of a model that is stuck in a loop: an opening, and the text that then repeats."""

_BLOCK = "\n\n<｜DSML｜tool_calls>\n"
_INVOKE = '<｜DSML｜invoke name="tide">\n'
_STRING = '<｜DSML｜parameter name="port" string="true">'
_JSON = '<｜DSML｜parameter name="days" string="false">'

RUNAWAYS = {
    "prose": ("", "tide "),
    "blank lines": ("", "\n"),
    "backticks": ("", "`"),
    "angle brackets": ("", "<"),
    "half tags": ("", "<｜DSML｜"),
    "endless attribute": ('<｜DSML｜invoke name="', "x"),
    "think openers": ("", "<think>"),
    "think closers": ("", "</think>"),
    "block openers": ("", _BLOCK),
    "openers and talk": ("", f"{_BLOCK}no"),
    "openers in code": ("```\n", _BLOCK + _INVOKE),
    "stray closers": ("", "</｜DSML｜invoke> "),
    "unclosed invokes": (_BLOCK, f"{_INVOKE}{_STRING}x"),
    "whole calls": (_BLOCK, f"{_INVOKE}</｜DSML｜invoke>"),
    "restarted values": ("", f"{_BLOCK}{_INVOKE}{_STRING}</think>"),
    "calls in a value": (_BLOCK + _INVOKE + _STRING, f"{_INVOKE}{_STRING}</｜DSML｜parameter>"),
    "unmarked closers": ("", "</invoke> "),
    "string value": (_BLOCK + _INVOKE + _STRING, "tide "),
    "tags in a value": (_BLOCK + _INVOKE + _STRING, "</parameter>"),
    "nested value": (_BLOCK + _INVOKE + _JSON, "["),
    "quotes in a value": (_BLOCK + _INVOKE + _JSON, "\\'"),
    "nested body": (_BLOCK + _INVOKE, '{"arguments":'),
}
