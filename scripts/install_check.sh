#!/usr/bin/env bash
# Installs each distribution outside the checkout, from its wheel in dist/ and from the last commit.
# fusee runs the demo, and fusee-runtime serves two files.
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

# This environment has only what pip installs for the requirement.
check_runtime() {
  local environment=$scratch/$1
  echo "==> Installing $2"
  "$checkout/.venv/bin/python" -m venv "$environment"
  "$environment/bin/python" -m pip install --quiet "$2"
  [[ ! -e $(site_packages "$environment")/torch ]]
  "$checkout/.venv/bin/python" "$checkout/scripts/serve_check.py" "$environment/bin/fusee" "$scratch"
}

cp examples/demo.py "$scratch"
cd "$scratch"
check wheel "$checkout"/dist/fusee-*.whl
check git "git+file://$checkout"

runtime_wheel=$(echo "$checkout"/dist/fusee_runtime-*.whl)
(($(stat -c %s "$runtime_wheel") <= 5000000))
"$checkout/.venv/bin/fusee" build HuggingFaceTB/SmolLM2-135M-Instruct -o chat.fusee
"$checkout/.venv/bin/fusee" build sentence-transformers/all-MiniLM-L6-v2 -o minilm.fusee
check_runtime runtime-wheel "${runtime_wheel}[serve]"
# After a name, pip before 24.1 takes no URL without a host.
check_runtime runtime-git "fusee-runtime[serve] @ git+file://localhost$checkout#subdirectory=runtime"
echo "==> All four installs work"
