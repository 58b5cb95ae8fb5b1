#!/usr/bin/env bash
# Runs clang-tidy on every C++ source file, with the compile commands in the given build folder.
set -euo pipefail
cd "$(dirname "$0")/.."

# Clang cannot read GCC's precompiled headers. Without them, it also finds the includes that they would hide.
export BUILD=$1/lint
mkdir -p "$BUILD"
sed -E 's/-include [^ ]*cmake_pch\.hxx//' "$1/compile_commands.json" >"$BUILD/compile_commands.json"

tidy() {
  local flags=(-p "$BUILD" "$1") output
  # The benchmark builds its own program, outside CMake.
  [[ $1 != bench/* ]] || flags=("$1" -- -std=c++20)
  # Held back until the end, so that the jobs' findings do not interleave.
  output=$(clang-tidy-22 --quiet "${flags[@]}" 2>&1) || {
    grep -v 'warnings\? generated' <<<"$output"
    return 1
  }
}
export -f tidy

# shellcheck disable=SC2016
find src python tests/cpp bench examples -name '*.cpp' -print0 | xargs -0 -n1 -P "${JOBS:-2}" bash -c 'tidy "$1"' _
