#!/usr/bin/env bash
# Builds a wheel with the binary in it, for this system. It needs Rust and Python, and fetches maturin.
# Usage: scripts/wheel.sh FOLDER
set -euo pipefail
mkdir -p "${1:?name a folder for the wheel}"
folder=$(cd "$1" && pwd)
cd "$(dirname "$0")/.."

tools=$(mktemp -d)
trap 'rm -rf "$tools"' EXIT
python3 -m venv "$tools"
"$tools/bin/pip" install --quiet maturin==1.17.1
"$tools/bin/maturin" build --release --locked --out "$folder"
