#!/usr/bin/env bash
# Fuzzes each parser for SECONDS (default 600), all at once, optimised but with overflow checks.
# Usage: scripts/fuzz.sh [SECONDS]
set -euo pipefail
cd "$(dirname "$0")/.."
export PLEAT_FUZZ_SECONDS=${1:-600} PLEAT_FUZZ_SEED=${PLEAT_FUZZ_SEED:-$((RANDOM * RANDOM * 1000))}
cargo test --lib --config 'profile.dev.opt-level=2' fuzz -- --test-threads 16 --nocapture
