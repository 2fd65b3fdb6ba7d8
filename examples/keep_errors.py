#!/usr/bin/env python3
"""A strategy for pleat: old results keep only their lines about errors, and then the oldest steps go.

Try it: pleat compare PATH --strategy 'exec:python3 examples/keep_errors.py'
"""

import json
import re
import sys
from typing import Any

ERROR = re.compile(rb"^.*(error|failed|exception).*\n", re.IGNORECASE | re.MULTILINE)

question = json.load(sys.stdin.buffer)
items, size = question["items"], sum(item["tokens"] for item in question["items"])
edits: list[dict[str, Any]] = []
gaps: list[dict[str, Any]] = []

for index, item in enumerate(items[: question["steps"][-1]["from"]] if question["steps"] else []):
    for number, part in enumerate(item["parts"]):
        if part["kind"] == "result" and part["tokens"] > 100:
            text, at = part["text"].encode(), {"item": index, "part": number}  # Quotes count bytes.
            quotes = [at | {"start": line.start(), "end": line.end()} for line in ERROR.finditer(text)][:5]
            edits.append(at | {"text": [*quotes, "[other lines omitted; rerun to see]"]})
            saved = part["tokens"] - 10 - sum(quote["end"] - quote["start"] for quote in quotes) // 3
            item["tokens"], size = item["tokens"] - saved, size - saved

for step in question["steps"]:
    if step["droppable"] and size > question["budget"]["target"]:
        size -= sum(item["tokens"] for item in items[step["from"] : step["gap_to"]])
        start = gaps.pop()["from"] if gaps and gaps[-1]["to"] == step["from"] else step["from"]
        gaps.append({"from": start, "to": step["gap_to"], "note": ["[finished steps omitted; rerun for details]"]})
        edits = [edit for edit in edits if not step["from"] <= edit["item"] < step["to"]]

json.dump({"version": 1, "gaps": gaps, "edits": edits}, sys.stdout)
