#!/usr/bin/env python3
"""Measures `pleat count` against what providers billed.

Each line of the gzipped input is {"api", "request", "usage"}. Requests are split by their tool set, or by their history
if they have no tools: the constants are fitted on two thirds, and the remaining third is the check.
"""

import argparse
import gzip
import hashlib
import json
import statistics
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from typing import Any

Row = dict[str, Any]


def billed(row: Row) -> int:
    usage = row["usage"]
    apart = (usage.get("cache_creation_input_tokens") or 0) + (usage.get("cache_read_input_tokens") or 0)
    return int(usage.get("prompt_tokens") or usage["input_tokens"] + apart)


def is_for_checking(row: Row) -> bool:
    request = row["request"]
    key = json.dumps(request.get("tools") or request.get("messages") or request.get("input"), sort_keys=True)
    return hashlib.sha256(key.encode()).digest()[0] % 3 == 0


def counted(pleat: str, row: Row) -> int:
    command = [pleat, "count", "--json", "--api", row["api"], "-"]
    printed = subprocess.run(command, input=json.dumps(row["request"]), capture_output=True, text=True, check=True)
    return int(json.loads(printed.stdout)["total"])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("requests")
    parser.add_argument("--pleat", default="target/release/pleat")
    parser.add_argument("--median", type=float, default=1.0, help="fail above this error over all requests, in percent")
    parser.add_argument("--p90", type=float, default=10.0, help="the same for the 90th percentile")
    arguments = parser.parse_args()
    with gzip.open(arguments.requests) as lines:
        rows: list[Row] = [json.loads(line) for line in lines]
    with ThreadPoolExecutor(4) as pool:
        errors = list(pool.map(lambda row: abs(counted(arguments.pleat, row) / billed(row) - 1) * 100, rows))
    is_within = True
    for api in sorted({row["api"] for row in rows}):
        for part, checks in [("fitted", [False]), ("checked", [True]), ("all", [False, True])]:
            pairs = zip(rows, errors, strict=True)
            own = [error for row, error in pairs if row["api"] == api and is_for_checking(row) in checks]
            median, p90 = statistics.median(own), statistics.quantiles(own, n=10)[-1]
            print(f"{api:<10}{part:<8}{len(own):>4} requests  median {median:5.2f}%  90th percentile {p90:5.2f}%")
            is_within &= part != "all" or (median <= arguments.median and p90 <= arguments.p90)
    sys.exit(0 if is_within else 1)


if __name__ == "__main__":
    main()
