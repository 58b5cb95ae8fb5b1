# Every target but gpu-check first installs what it needs; `make help` lists them.

JOBS ?= $(shell nproc)
export JOBS
export CMAKE_BUILD_PARALLEL_LEVEL ?= $(JOBS)

# `make bench-language` builds llama.cpp for this processor, and needs only its library.
setup-bench-language: export CMAKE_ARGS = -DGGML_NATIVE=ON -DLLAVA_BUILD=OFF

BIN := .venv/bin
PY := $(BIN)/python
PYTEST := $(PY) -m pytest tests/python -n $(JOBS) --dist worksteal
DEV := build/dev
SITE_PACKAGES = $(shell $(PY) -c 'import sysconfig; print(sysconfig.get_path("platlib"))')
CPP_FILES = $(shell find src include python tests/cpp tests/deploy tests/fuzz bench examples -name '*.[ch]' -o -name '*.[ch]pp')
# It lives in the environment, so that a new environment gets a new install.
INSTALLED := .venv/fusee-installed

.PHONY: help build demo test test-slow soak test-ways conformance sanitize fuzz install bench bench-text bench-operators bench-scaling bench-language bench-quality bench-deploy bench-serving bench-distributed gpu-check gpu-bundle lint format wheel install-check clean
.PHONY: setup setup-serve setup-soak setup-demo setup-test setup-bench setup-bench-language setup-lint setup-wheel
# Set-up must come before the build; the builds are parallel within themselves.
.NOTPARALLEL:

help: ## List the targets
	@sed -n 's/^\([a-z-]*\):.*## /\1\t/p' Makefile | expand -t 20

demo: setup-demo build ## Embed sentences with MiniLM beside eager, and stream a reply from SmolLM2
	@$(PY) examples/demo.py
	@$(PY) examples/chat.py

test: setup-test setup-serve build ## The C++ tests, then the Python tests (ARGS go to pytest)
	seq 0 $$(($(JOBS) - 1)) | GTEST_TOTAL_SHARDS=$(JOBS) xargs -P $(JOBS) -I{} \
	  env GTEST_SHARD_INDEX={} $(DEV)/tests/cpp/fusee_tests --gtest_brief=1
	$(PYTEST) -m "not slow" $(ARGS)

test-slow: setup-test setup-serve build ## The Python tests that `make test` leaves out
	@scripts/setup.sh --system-only emulation
	$(PYTEST) -m slow $(ARGS)

soak: setup-test setup-serve setup-soak build ## Load the server for ten minutes, and run schemathesis against it
	SOAK_SECONDS=600 $(PY) -m pytest -s tests/python/test_server_under_load.py $(ARGS)

test-ways: setup-test build ## All tests of operators and the random programs, through fusee.compile and through files
	$(PYTEST) -m "not slow" --way fusee.compile --way file $(ARGS)

conformance: setup-test build ## Sort PyTorch's OpInfo entries as native, fallback or wrong; writes docs/coverage.md
	@$(PY) -m conformance $(ARGS)

sanitize: ## The C++ tests under ASan and UBSan
	@scripts/setup.sh --system-only
	cmake -S . -B build/sanitize -G Ninja -DCMAKE_BUILD_TYPE=RelWithDebInfo \
	  -DFUSEE_PYTHON=OFF -DFUSEE_TESTS=ON -DFUSEE_SANITIZE=ON
	cmake --build build/sanitize --target fusee_tests
	UBSAN_OPTIONS=halt_on_error=1:print_stacktrace=1 build/sanitize/tests/cpp/fusee_tests --gtest_brief=1

fuzz: setup-test build ## Run libFuzzer under ASan on each parser, for SECONDS each (600)
	@scripts/setup.sh --system-only fuzz
	@scripts/fuzz.sh $(or $(SECONDS),600)

bench: setup-bench build ## Time the fixed set of models and the text jobs, or any model from timm or transformers, beside ONNX Runtime and OpenVINO (ARGS=--help)
	@$(PY) -m bench $(ARGS)
	@$(if $(ARGS),,$(PY) -m bench.text)

bench-text: setup-bench build ## Time embedding, reranking, classifying and tagging on real checkpoints and text (ARGS=--help)
	@$(PY) -m bench.text $(ARGS)

bench-operators: setup build ## Time over 250 operators and fusions beside eager, worst first (ARGS=--help)
	@$(PY) -m bench.operators $(ARGS)

bench-scaling: setup-bench build ## Predict a frozen model's speed-up on 16 and 64 threads from its tasks' times (ARGS=--help)
	@$(PY) -m bench.scaling $(ARGS)

bench-language: setup-bench setup-bench-language build ## Time generation beside llama.cpp, warm starts and fusions (ARGS=--help)
	@$(PY) -m bench.language $(ARGS)

bench-quality: setup-bench build ## Compare real checkpoints' answers in int8 and int4 with those in fp32 (ARGS=--help)
	@$(PY) -m bench.quality $(ARGS)

bench-deploy: setup-bench build ## Time a .fusee file's start-up beside ONNX Runtime, and its calls (ARGS=--help)
	@$(PY) -m bench.deploy $(ARGS)

bench-serving: setup-bench setup-bench-language setup-serve build ## Time the server beside ONNX Runtime and llama.cpp's server (ARGS=--help)
	@$(PY) -m bench.serving $(ARGS)

bench-distributed: setup-bench build ## Time a model on two ranks beside eager and Inductor, and each pass across a link (ARGS=--help)
	@$(PY) -m bench.distributed $(ARGS)

gpu-check: ## Test and time Fusee on an NVIDIA GPU with PYTHON's PyTorch; installs and downloads nothing
	@$(or $(PYTHON),python3) scripts/gpu_check.py $(ARGS)

gpu-bundle: setup-test ## Build ahead what gpu-check unpacks, for the Python version of GPU_PYTHON
	@$(PY) scripts/gpu_site.py $(or $(GPU_PYTHON),python3.12)

lint: setup-lint setup-serve $(INSTALLED) ## Check formatting, lints, types and the order of imports
	@echo "clang-format-19 --dry-run" && clang-format-19 --dry-run --Werror $(CPP_FILES)
	$(BIN)/ruff format --check --quiet
	$(BIN)/ruff check --quiet
	$(BIN)/mypy
	$(BIN)/lint-imports --no-cache --no-logo
	@cmake --build $(DEV) --target tables >/dev/null
	scripts/lint_cpp.sh $(DEV)

format: setup-lint ## Format all C++ and Python
	@echo "clang-format-19 -i" && clang-format-19 -i $(CPP_FILES)
	$(BIN)/ruff check --quiet --select I --fix
	$(BIN)/ruff format --quiet

build: setup $(INSTALLED) ## Build in build/dev, and install into .venv as an editable package
	@cmake --build $(DEV)
	@cmake --install $(DEV) --component python --prefix "$(SITE_PACKAGES)" >/dev/null
	@cmake --install $(DEV) --component command --prefix .venv >/dev/null

install: build ## Install the fusee command, libfusee_runtime and its headers in PREFIX (/usr/local)
	cmake --install $(DEV) --strip --prefix "$(or $(PREFIX),/usr/local)"

wheel: setup-wheel ## Build self-contained wheels of fusee and fusee-runtime in dist/
	rm -rf build/unrepaired dist/fusee*.whl
	$(PY) -m pip wheel --no-deps --no-build-isolation -Cbuild-dir=build/wheel --wheel-dir build/unrepaired .
	$(PY) -m pip wheel --no-deps --no-build-isolation -Cbuild-dir=../build/runtime-wheel --wheel-dir build/unrepaired ./runtime
	PATH="$(CURDIR)/$(BIN):$$PATH" $(BIN)/auditwheel repair --wheel-dir dist build/unrepaired/*.whl

install-check: setup-test setup-serve build wheel ## Run the demo and the server outside the checkout, installed from the wheels and from git
	@scripts/install_check.sh

clean: ## Remove what was built, but keep .venv
	rm -rf build dist $(INSTALLED)

setup:
	@scripts/setup.sh

setup-demo setup-serve setup-soak setup-test setup-bench setup-bench-language setup-lint setup-wheel:
	@scripts/setup.sh $(@:setup-%=%)

# Done again when the metadata changes or the build folder is gone.
$(INSTALLED): pyproject.toml $(if $(wildcard $(DEV)/build.ninja),,setup)
	@echo "==> Building Fusee in $(DEV) and installing it into .venv; the first time, this takes several minutes"
	$(PY) -m pip install --no-deps --no-build-isolation --editable . \
	  -Cbuild-dir=$(DEV) -Ccmake.build-type=Release -Ccmake.define.FUSEE_TESTS=ON -Cinstall.strip=false
	@touch $@
