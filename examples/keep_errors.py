#!/usr/bin/env python3
"""A strategy for pleat: old results keep only their lines about errors, and then the oldest steps go.

Try it: pleat compare PATH --strategy 'exec:python3 examples/keep_errors.py' --set lines=1,5
"""

import json
import re
import sys
from typing import Any

ERROR = re.compile(rb"^.*(error|failed|exception).*\n", re.IGNORECASE | re.MULTILINE)

question = json.load(sys.stdin.buffer)
items, size = question["items"], sum(item["tokens"] for item in question["items"])
most_lines = question["parameters"].get("lines", 5)
edits: list[dict[str, Any]] = []
drop: list[int] = []

for index, item in enumerate(items):
    for number in item["editable"]:
        part = item["parts"][number]
        if (part["kind"] == "result" or item["output"]) and part["tokens"] > 100:
            text, at = part["text"].encode(), {"item": index, "part": number}  # Quotes count bytes.
            quotes = [at | {"start": line.start(), "end": line.end()} for line in ERROR.finditer(text)][:most_lines]
            edits.append(at | {"text": [*quotes, "[other lines omitted]"]})
            saved = part["tokens"] - 10 - sum(quote["end"] - quote["start"] for quote in quotes) // 3
            item["tokens"], size = item["tokens"] - saved, size - saved

for number, step in enumerate(question["steps"]):
    if step["droppable"] and size > question["budget"]["target"]:
        size -= sum(item["tokens"] for item in items[step["from"] : step["gap_to"]])
        drop.append(number)

json.dump({"version": 2, "drop": drop, "edits": edits}, sys.stdout)
