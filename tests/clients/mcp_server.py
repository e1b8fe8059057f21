"""An MCP server on stdio, with one tool."""

import json
import sys

TOOL = {
    "name": "price",
    "description": "Gives the price of an item.",
    "inputSchema": {
        "type": "object",
        "properties": {"item": {"type": "string"}},
        "required": ["item"],
    },
    "annotations": {"readOnlyHint": True},
}


def answer(method, parameters):
    if method == "initialize":
        result = {
            "protocolVersion": parameters["protocolVersion"],
            "capabilities": {"tools": {}},
            "serverInfo": {"name": "shop", "version": "1"},
        }
    elif method == "tools/list":
        result = {"tools": [TOOL]}
    elif method == "tools/call":
        text = f"{parameters['arguments']['item']} costs 317 coins"
        result = {"content": [{"type": "text", "text": text}]}
    else:
        return {"error": {"code": -32601, "message": "Method not found"}}
    return {"result": result}


for request in map(json.loads, sys.stdin):
    if "id" in request:
        response = answer(request["method"], request.get("params"))
        print(json.dumps({"jsonrpc": "2.0", "id": request["id"]} | response), flush=True)
