#!/usr/bin/env python3
"""Measures `pleat count` against the tokens that Claude billed for long tool results.

Each line of the gzipped input is {"source", "model", "text", "tokens"}. They are split by source: the weights are
fitted on two thirds, and the remaining third is the check.
"""

import argparse
import gzip
import hashlib
import json
import statistics
import sys
from concurrent.futures import ThreadPoolExecutor

from count_error import Row, counted

# What the billed figure includes of the framing around a result.
FRAMING = 11


def is_for_checking(row: Row) -> bool:
    return hashlib.sha256(row["source"].encode()).digest()[1] % 3 == 0


def error(pleat: str, row: Row) -> float:
    def total(text: str) -> int:
        request = {"model": row["model"], "messages": [{"role": "user", "content": text}]}
        return counted(pleat, {"api": "messages", "request": request})

    return float(abs((total(row["text"]) - total("") + FRAMING) / row["tokens"] - 1) * 100)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("texts")
    parser.add_argument("--pleat", default="target/release/pleat")
    parser.add_argument("--median", type=float, default=2.5, help="fail above this error on the check, in percent")
    parser.add_argument("--p90", type=float, default=8.0, help="the same for the 90th percentile")
    arguments = parser.parse_args()
    with gzip.open(arguments.texts) as lines:
        rows: list[Row] = [json.loads(line) for line in lines]
    with ThreadPoolExecutor(4) as pool:
        errors = list(pool.map(lambda row: error(arguments.pleat, row), rows))
    for part, is_checked in [("fitted", False), ("checked", True)]:
        own = [error for row, error in zip(rows, errors, strict=True) if is_for_checking(row) == is_checked]
        median, p90 = statistics.median(own), statistics.quantiles(own, n=10)[-1]
        print(f"{part:<8}{len(own):>4} texts  median {median:5.2f}%  90th percentile {p90:5.2f}%")
    sys.exit(0 if median <= arguments.median and p90 <= arguments.p90 else 1)


if __name__ == "__main__":
    main()
