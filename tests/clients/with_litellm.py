import json

import litellm
from pydantic import TypeAdapter
from task import INSTRUCTIONS, MODE, MODEL, QUESTIONS, TOOLS, Outcome

litellm.telemetry = False
functions = {tool.__name__: tool for tool in TOOLS}
tools = [
    {
        "type": "function",
        "function": {
            "name": name,
            "description": tool.__doc__,
            "parameters": TypeAdapter(tool).json_schema(),
        },
    }
    for name, tool in functions.items()
]
schema = Outcome if MODE == "schema" else None
history = [{"role": "system", "content": INSTRUCTIONS}]


def complete():
    request = MODEL | {"messages": history, "tools": tools, "response_format": schema}
    if MODE == "stream":
        response = litellm.stream_chunk_builder(list(litellm.completion(**request, stream=True)))
    else:
        response = litellm.completion(**request)
    history.append(response.choices[0].message)
    return history[-1]


for question in QUESTIONS:
    history.append({"role": "user", "content": question})
    while (message := complete()).tool_calls:
        for call in message.tool_calls:
            result = functions[call.function.name](**json.loads(call.function.arguments))
            history.append({"role": "tool", "tool_call_id": call.id, "content": result})
    print(schema.model_validate_json(message.content) if schema else message.content)
