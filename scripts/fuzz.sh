#!/usr/bin/env bash
# `fuzz.sh SECONDS [PARSER...]` runs libFuzzer on each parser for that long. Findings and logs stay in build/fuzz.
set -euo pipefail
cd "$(dirname "$0")/.."

export SECONDS_EACH=$1
parsers=("${@:2}")
((${#parsers[@]})) || mapfile -t parsers < <(basename -s .cpp tests/fuzz/*.cpp)

cmake -S . -B build/fuzz -G Ninja --log-level=WARNING -DCMAKE_C_COMPILER=clang-19 -DCMAKE_CXX_COMPILER=clang++-19 \
  -DCMAKE_BUILD_TYPE=Release -DFUSEE_PYTHON=OFF -DFUSEE_LLVM=OFF -DFUSEE_SANITIZE=address,fuzzer-no-link
cmake --build build/fuzz --target "${parsers[@]/#/fuzz_}"
[[ -d build/fuzz/corpus ]] || .venv/bin/python tests/fuzz/seeds.py build/fuzz/corpus

fuzz() {
  local status=0
  "build/fuzz/tests/fuzz/fuzz_$1" -max_total_time="$SECONDS_EACH" -timeout=20 -artifact_prefix="build/fuzz/$1-" \
    "build/fuzz/corpus/$1" &>"build/fuzz/$1.log" || status=1
  echo "$1: $(grep -E '^(Done|SUMMARY)' "build/fuzz/$1.log")"
  return $status
}
export -f fuzz

# shellcheck disable=SC2016
printf '%s\n' "${parsers[@]}" | xargs -n1 -P "${JOBS:-2}" bash -c 'fuzz "$1"' _
