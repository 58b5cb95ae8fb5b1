#!/usr/bin/env bash
# Runs clang-tidy on every C++ source file, with the compile commands in the given build folder.
set -euo pipefail
cd "$(dirname "$0")/.."

# Clang cannot read GCC's precompiled headers. Without them, it also finds the includes that they would hide.
export BUILD=$1/lint
mkdir -p "$BUILD"
sed -E 's/-include [^ ]*cmake_pch\.hxx|-fno-gnu-unique//g' "$1/compile_commands.json" >"$BUILD/compile_commands.json"

# A file that passed is not checked again until it, one of the project's headers in it, or the checker changes.
export PASSED=${XDG_CACHE_HOME:-$HOME/.cache}/fusee-lint
mkdir -p "$PASSED"
CHECKER=$(clang-tidy-22 --version | cat - .clang-tidy scripts/lint_cpp.sh src/format/fusee.fbs | sha256sum)
export CHECKER

key_of() {
  c++ -MM -MG -nostdinc -Isrc -Iinclude -Itests/cpp "$1" | tr -s ' \\' '\n' | grep -E '^(src|include|python|tests|bench|examples)/' |
    xargs sha256sum | cat - <(echo "$CHECKER") | sha256sum | cut -c1-64
}

tidy() {
  local flags=(-p "$BUILD" "$1") output stamp
  stamp=$PASSED/$(key_of "$1")
  [[ ! -e $stamp ]] || return 0
  # These are built outside the project's CMake.
  [[ $1 != bench/* && $1 != tests/deploy/* ]] || flags=("$1" -- -std=c++20 -Iinclude)
  [[ $1 != *.c ]] || flags=("$1" -- -Iinclude)
  # Held back until the end, so that the jobs' findings do not interleave.
  output=$(clang-tidy-22 --quiet "${flags[@]}" 2>&1) || {
    grep -v 'warnings\? generated' <<<"$output"
    return 1
  }
  touch "$stamp"
}
export -f key_of tidy

# shellcheck disable=SC2016
find src python tests/cpp tests/deploy tests/fuzz bench examples \( -name '*.cpp' -o -name '*.c' \) -print0 |
  xargs -0 -n1 -P "${JOBS:-2}" bash -c 'tidy "$1"' _
