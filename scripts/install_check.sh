#!/usr/bin/env bash
# Installs Fusee outside the checkout, from the wheel in dist/ and then from the last commit, and runs the demo on each.
set -euo pipefail
cd "$(dirname "$0")/.."

checkout=$PWD
scratch=$(mktemp -d)
trap 'rm -rf "$scratch"' EXIT
unset PYTHONPATH

site_packages() { "$1/bin/python" -c 'import sysconfig; print(sysconfig.get_path("purelib"))'; }

# A new environment that borrows PyTorch and the rest from .venv by links, but nothing of the editable install.
make_environment() {
  local target
  "$checkout/.venv/bin/python" -m venv --without-pip "$1"
  target=$(site_packages "$1")
  find "$(site_packages "$checkout/.venv")" -mindepth 1 -maxdepth 1 ! -iname '*fusee*' ! -name __pycache__ \
    -exec ln -s -t "$target" {} +
}

check() {
  local environment=$scratch/$1 source=$2 imported
  echo "==> Installing $source"
  make_environment "$environment"
  "$environment/bin/python" -m pip install --quiet --no-deps "$source"
  imported=$("$environment/bin/python" -c 'import fusee._native as native; print(native.__file__)')
  if [[ $imported != "$environment"/* ]]; then
    echo "Imported $imported instead of the copy just installed." >&2
    exit 1
  fi
  # With an empty PATH there is no compiler to fall back on.
  PATH=/nonexistent "$environment/bin/python" demo.py
  PATH=/nonexistent "$environment/bin/fusee" --version
}

cp examples/demo.py "$scratch"
cd "$scratch"
check wheel "$checkout"/dist/fusee-*.whl
check git "git+file://$checkout"
echo "==> Both installs run the demo"
