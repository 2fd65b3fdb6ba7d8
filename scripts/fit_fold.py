#!/usr/bin/env python3
"""Fits the weights of `fold` and the patience of the cost trigger to saved conversations.

Every other file of each folder, in order of name, is fitted. The others are held out, and only reported.

  fit_fold.py weights FOLDER...    Writes strategies/src/fold/weights.rs
  fit_fold.py trigger FOLDER...    Replays the folders under a grid of settings, after a build with those weights

The fit is a ridge-penalised Poisson regression. At up to 14 points in each conversation, a term's label is whether the
next 35 steps' actions used it before anything showed it again. That is divided by (the number of old terms that the
same action used)^0.8, and discounted by 2% a step.

It needs numpy, and `zstd` for files that are packed with it.
"""

import argparse
import gzip
import json
import subprocess
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

ROOT = Path(__file__).resolve().parent.parent
RIDGE = 3.0
NEWTON_STEPS = 25
KEEP = "12000,19000,28000,40000"
PATIENCE = "160,300,420,600"
Matrix = NDArray[np.float64]


def halves(folders: list[Path]) -> tuple[list[Path], list[Path]]:
    """The files to fit, and those to hold out."""
    files = [sorted(path for path in folder.iterdir() if ".json" in path.name) for folder in folders]
    return [path for own in files for path in own[::2]], [path for own in files for path in own[1::2]]


def unpacked(path: Path) -> bytes:
    if path.suffix == ".zst":
        return subprocess.check_output(["zstd", "-dc", path])
    return gzip.decompress(path.read_bytes()) if path.suffix == ".gz" else path.read_bytes()


def samples(sampler: Path, paths: list[Path]) -> tuple[list[str], Matrix]:
    """The names of the signs, and a row for each sample."""
    with ThreadPoolExecutor(2) as pool:
        outputs = list(pool.map(lambda path: subprocess.check_output([sampler], input=unpacked(path)), paths))
    names: list[str] = json.loads(outputs[0].partition(b"\n")[0])
    rows = np.frombuffer(b"".join(output.partition(b"\n")[2] for output in outputs), dtype="<f4")
    return names, rows.reshape(-1, 3 + len(names)).astype(np.float64)


def fit(rows: Matrix) -> Matrix:
    """A Poisson regression of the need on the signs, with a ridge penalty on all but the constant."""
    count, need, signs = rows[:, 1], rows[:, 2], rows[:, 3:]
    penalty = RIDGE * np.diag([0.0] + [1.0] * (signs.shape[1] - 1))
    weights = np.zeros(signs.shape[1])
    weights[0] = np.log(need.sum() / count.sum())
    for _ in range(NEWTON_STEPS):
        expected = count * np.exp(signs @ weights)
        step = np.linalg.solve((signs.T * expected) @ signs + penalty, signs.T @ (need - expected) - penalty @ weights)
        weights += step / max(1.0, np.abs(signs @ step).max() / 4)
    return weights


def found_in_top_tenth(rows: Matrix, weights: Matrix) -> float:
    """The share of all need that lies in the tenth of the terms that the weights rank highest."""
    ranked = rows[np.argsort(-(rows[:, 3:] @ weights))]
    return float(ranked[ranked[:, 1].cumsum() <= ranked[:, 1].sum() / 10, 2].sum() / ranked[:, 2].sum())


def write_weights(sampler: Path, folders: list[Path], target: Path) -> None:
    (names, fitted), (_, held_out) = (samples(sampler, paths) for paths in halves(folders))
    columns = []
    for is_line, what in enumerate(["names", "lines"]):
        own, others = (rows[rows[:, 0] == is_line] for rows in (fitted, held_out))
        columns.append(fit(own))
        shares = [found_in_top_tenth(rows, columns[-1]) for rows in (own, others)]
        print(
            f"The top tenth of the {what} has {shares[0]:.0%} of the need where fitted, and {shares[1]:.0%} held out."
        )
    pairs = [f"[{name:.2f}, {line:.2f}]," for name, line in zip(*columns, strict=True)]
    width = max(map(len, pairs))
    rows = "".join(f"    {pair:{width}} // {name}\n" for pair, name in zip(pairs, names, strict=True))
    target.write_text(
        "//! The fitted weights of `fold`. `scripts/fit_fold.py` writes this file.\n\n"
        "/// The weight of each sign in `need.rs`, for names and for lines.\n"
        "#[rustfmt::skip]\n#[allow(clippy::approx_constant)]\n"
        f"pub(super) const WEIGHTS: [[f32; 2]; {len(names)}] = [\n{rows}];\n"
    )


def sweep_trigger(pleat: str, folders: list[Path]) -> None:
    grid = ["--strategy", "fold", "--trigger", "cost", "--keep", KEEP, "--patience", PATIENCE, "--json"]
    results = [
        json.loads(subprocess.check_output([pleat, "compare", *paths, *grid]))["results"] for paths in halves(folders)
    ]
    print("keep   patience   fitted: cost, with rereading, starved   held out: the same")
    for fitted, held_out in zip(*results, strict=True):
        figures = [
            f"{it['cost']:.3f} {it['cost_with_rereading']:.3f} {it['starved']:6.1%}" for it in (fitted, held_out)
        ]
        print(f"{fitted['keep']:<6} {fitted['patience']:<10} {figures[0]:<39} {figures[1]}")
    for keep in map(int, KEEP.split(",")):
        best = min(
            (it for it in results[0] if it["keep"] == keep), key=lambda it: it["cost_with_rereading"] + it["starved"]
        )
        print(f"With --keep {keep}, cost with rereading plus starved is least at --patience {best['patience']}.")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("what", choices=["weights", "trigger"])
    parser.add_argument("folders", type=Path, nargs="+")
    parser.add_argument("--pleat", default="pleat")
    parser.add_argument("--sampler", type=Path, help="a build of examples/fold_samples.rs [default: builds one]")
    parser.add_argument("--out", type=Path, default=ROOT / "strategies/src/fold/weights.rs")
    arguments = parser.parse_args()
    if arguments.what == "trigger":
        return sweep_trigger(arguments.pleat, arguments.folders)
    if not arguments.sampler:
        subprocess.run(["cargo", "build", "--example", "fold_samples"], cwd=ROOT, check=True)
    sampler = arguments.sampler or ROOT / "target/debug/examples/fold_samples"
    return write_weights(sampler, arguments.folders, arguments.out)


if __name__ == "__main__":
    main()
