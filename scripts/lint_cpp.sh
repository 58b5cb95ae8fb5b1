#!/usr/bin/env bash
# Runs clang-tidy on every C++ source file, with the compile commands in the given build folder.
set -euo pipefail
cd "$(dirname "$0")/.."

export BUILD=$1

tidy() {
  local flags=(-p "$BUILD" "$1") output
  # The benchmark builds its own program, outside CMake.
  [[ $1 != bench/* ]] || flags=("$1" -- -std=c++20)
  # Held back until the end, so that the jobs' findings do not interleave.
  output=$(clang-tidy-19 --quiet "${flags[@]}" 2>&1) || {
    grep -v 'warnings\? generated' <<<"$output"
    return 1
  }
}
export -f tidy

# shellcheck disable=SC2016
find src python tests/cpp bench examples -name '*.cpp' -print0 | xargs -0 -n1 -P "${JOBS:-2}" bash -c 'tidy "$1"' _
