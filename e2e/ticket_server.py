"""An MCP server with one tool, for a harness to load on demand."""

import json
import sys

TOOL = {"name": "open_ticket", "description": "Opens a ticket.", "inputSchema": {"type": "object"}}
RESULTS = {
    "initialize": {
        "protocolVersion": "2025-06-18",
        "capabilities": {"tools": {}},
        "serverInfo": {"name": "desk", "version": "1"},
    },
    "tools/list": {"tools": [TOOL]},
}

for request in map(json.loads, sys.stdin):
    if "id" in request:
        reply = {"jsonrpc": "2.0", "id": request["id"], "result": RESULTS.get(request["method"], {})}
        print(json.dumps(reply), flush=True)
