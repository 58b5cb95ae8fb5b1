#!/usr/bin/env bash
# Installs what is missing for a build and for the named extras of pyproject.toml: scripts/setup.sh [test] [lint] ...
# `--system-only` stops before Python, and also takes `emulation` and `fuzz`.
# With everything in place it says nothing and takes a moment.
set -euo pipefail
cd "$(dirname "$0")/.."

packages=(g++ cmake ninja-build ccache llvm-19-dev libzstd-dev zlib1g-dev libfmt-dev libxxhash-dev libflatbuffers-dev
  flatbuffers-compiler libzip-dev nlohmann-json3-dev libcli11-dev libdlpack-dev libgtest-dev librapidcheck-dev
  python3-venv python3-dev ocl-icd-opencl-dev)
tools=(c++ cmake ninja python3 flatc)
headers=(zstd.h zlib.h fmt/format.h xxhash.h flatbuffers/flatbuffers.h zip.h nlohmann/json.hpp CLI/CLI.hpp
  dlpack/dlpack.h gtest/gtest.h rapidcheck.h CL/cl.h)
if [[ " $* " == *" test "* ]]; then
  packages+=(pocl-opencl-icd pkgconf)
fi
if [[ " $* " == *" bench "* ]]; then
  packages+=(iproute2)
fi
if [[ " $* " == *" emulation "* && $(uname -m) == x86_64 ]]; then
  packages+=(qemu-user g++-aarch64-linux-gnu)
fi
if [[ " $* " == *" fuzz "* ]]; then
  packages+=(clang-19 libclang-rt-19-dev)
fi
if [[ " $* " == *" lint "* ]]; then
  packages+=(clang-format-19 clang-tidy-22)
  tools+=(clang-format-19 clang-tidy-22)
fi

fail() {
  printf '%s\n' "$@" >&2
  exit 1
}

install_debian_packages() {
  local installed package missing=() as_root=()
  installed=$(dpkg-query -W -f='${Package} ${db:Status-Status}\n' "${packages[@]}" 2>/dev/null || true)
  for package in "${packages[@]}"; do
    grep -qxF "$package installed" <<<"$installed" || missing+=("$package")
  done
  ((${#missing[@]})) || return 0
  if ((EUID != 0)); then
    command -v sudo >/dev/null || fail "Packages are missing. As root, run: apt-get install ${missing[*]}"
    as_root=(sudo)
  fi
  echo "==> Installing Debian packages: ${missing[*]}"
  "${as_root[@]}" apt-get update -qq
  "${as_root[@]}" env DEBIAN_FRONTEND=noninteractive apt-get install -y -qq --no-install-recommends "${missing[@]}"
}

name_what_is_missing() {
  local tool header llvm_config missing=()
  for tool in "${tools[@]}"; do
    command -v "$tool" >/dev/null || missing+=("the program $tool")
  done
  for header in "${headers[@]}"; do
    c++ -std=c++20 -E -x c++ - <<<"#include <$header>" &>/dev/null || missing+=("the library that provides <$header>")
  done
  llvm_config=$(command -v llvm-config-19 || command -v llvm-config || true)
  if [[ -z ${LLVM_DIR:-} ]] && { [[ -z $llvm_config ]] || (($("$llvm_config" --version | cut -d. -f1) < 19)); }; then
    missing+=("LLVM 19 or later, with its headers and static libraries (or set LLVM_DIR)")
  fi
  ((${#missing[@]} == 0)) || fail "Without apt, these have to be installed by hand:" "${missing[@]/#/  - }" \
    "On Debian, the packages are: ${packages[*]}"
}

install_python_packages() {
  local missing requirements
  if [[ ! -x .venv/bin/pip ]]; then
    echo "==> Creating the Python environment .venv"
    "${PYTHON:-python3}" -m venv .venv
  fi
  .venv/bin/python -c 'import packaging, sys; sys.version_info >= (3, 11) or __import__("tomli")' 2>/dev/null ||
    .venv/bin/python -m pip install --quiet packaging 'tomli; python_version < "3.11"'
  missing=$(.venv/bin/python scripts/missing_requirements.py "$@")
  [[ -n $missing ]] || return 0
  mapfile -t requirements <<<"$missing"
  echo "==> Installing from PyPI into .venv: ${requirements[*]}"
  if grep -q '^torch' <<<"$missing"; then
    echo "    PyTorch is a download of several GB."
  fi
  .venv/bin/python -m pip install --no-compile "${requirements[@]}"
}

if command -v apt-get >/dev/null && command -v dpkg-query >/dev/null; then
  install_debian_packages
else
  name_what_is_missing
fi
[[ ${1:-} == --system-only ]] || install_python_packages "$@"
