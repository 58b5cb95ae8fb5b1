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
  # These are built outside the project's CMake.
  [[ $1 != bench/* && $1 != tests/deploy/* ]] || flags=("$1" -- -std=c++20 -Iinclude)
  [[ $1 != *.c ]] || flags=("$1" -- -Iinclude)
  # Held back until the end, so that the jobs' findings do not interleave.
  output=$(clang-tidy-22 --quiet "${flags[@]}" 2>&1) || {
    grep -v 'warnings\? generated' <<<"$output"
    return 1
  }
}
export -f tidy

# shellcheck disable=SC2016
find src python tests/cpp tests/deploy tests/fuzz bench examples \( -name '*.cpp' -o -name '*.c' \) -print0 |
  xargs -0 -n1 -P "${JOBS:-2}" bash -c 'tidy "$1"' _
