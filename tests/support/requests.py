"""Request fields that several tests send."""

# vllm 0.13.0 answers each of these with a 500.
SERVER_ERRORS = [
    ("top_logprobs", {"top_logprobs": "five"}),
    ("structured_outputs", {"structured_outputs": ["json"]}),
    ("tools", {"tools": [1], "tool_choice": {"type": "function", "function": {"name": "f"}}}),
    ("response_format", {"response_format": {"type": "json_schema"}}),
]
# Only llguidance reads this grammar, and vllm compiles JSON mode with xgrammar.
LARK = {"structured_outputs": {"grammar": 'start: %json {"type": "object"}'}}
JSON_MODE = {"response_format": {"type": "json_object"}}
