# make demo        build SmolLM2-1.7B with its draft, and stream an answer with and without speculation
# make test        lint, types and tests
# make test-triton the GPU tests again, on the oldest Triton that we support
# make test-compile   every GPU kernel for five kinds of GPU (see docs/gpu.md)
# make test-neon, make test-simde   the CPU kernels under emulation (see docs/cpu.md)
# make test-asan   the CPU kernels under AddressSanitizer
# make test-real   two real checkpoints against transformers (see docs/models.md)
# make test-gguf LLAMA_CPP=CHECKOUT   GGUF files that llama.cpp makes (see docs/checkpoints.md)
# make record-formats   record again what AutoGPTQ, AutoAWQ and ModelOpt pack, for the tests
# make race OLD=CHECKOUT BUNDLE=BUNDLE   this checkout against a release (see docs/benchmarks.md)
# make head-check HEAD=HEAD PROMPTS=FILE   a trained head against its library (see docs/training.md)
# make survey TEMPLATES=FOLDER   tools and reasoning against chat templates (see docs/tools.md)
# make gpu-check   the self-test, on a machine with a GPU (see docs/gpu.md)
# make gpu-excerpt the first layers of a real checkpoint, for gpu-check to compare too

PYTHON ?= python3
BIN := .venv/bin
SOURCES := pyproject.toml CMakeLists.txt $(wildcard $(addprefix plugins/cpu/*.,cpp h cmake))
GPU := $(shell nvidia-smi -L >/dev/null 2>&1 && echo yes)
DEMO := bundles/smollm2-1.7b

.PHONY: demo preflight test lint race head-check test-compile test-triton test-neon test-simde test-asan gpu-wheels gpu-excerpt gpu-check clean survey test-real test-gguf record-formats

demo: preflight .venv/installed-$(if $(GPU),cuda,base)
	test -f $(DEMO)/manifest.json || $(BIN)/engine build HuggingFaceTB/SmolLM2-1.7B-Instruct \
	    -o $(DEMO) --preset profiles/presets/smollm2-$(if $(GPU),cuda,cpu).toml
	$(BIN)/engine demo $(DEMO)

preflight:
	@command -v $(PYTHON) >/dev/null || { echo "error: $(PYTHON) is missing; install Python 3.11 or later"; exit 1; }
	@$(PYTHON) tools/preflight.py $(DEMO) $(if $(GPU),cuda,cpu)

.venv/pyvenv.cfg:
	$(PYTHON) -m venv .venv

# Editable, or the checkout's own `plugins` folder would hide the native module. Compiling every
# module of torch and Ray would take longer than the download, and few of them are ever imported.
.venv/installed-%: $(SOURCES) | .venv/pyvenv.cfg
	$(BIN)/pip install --quiet $(if $(filter dev,$*),--no-compile) -e '.$(if $(filter base,$*),,[$*])'
	$(if $(filter dev,$*),$(BIN)/pip install --quiet --no-compile --no-deps -r tests/heads/requirements.txt)
	touch $@

lint: .venv/installed-dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

# The tests start hundreds of processes, which should not each compile the sources again.
test: lint
	PYTHONDONTWRITEBYTECODE= $(BIN)/pytest -n 2 --dist loadfile --no-loadscope-reorder

race: .venv/installed-dev
	$(BIN)/python -m tests.released.race "$(OLD)" "$(BUNDLE)" $(RACE)

head-check: .venv/installed-dev
	$(BIN)/python -m tests.heads.trained "$(MODEL)" "$(HEAD)" "$(PROMPTS)" $(CHECK)

survey: .venv/installed-dev
	$(BIN)/python -m tests.text.survey "$(TEMPLATES)"

test-real: .venv/installed-dev
	$(BIN)/pytest -s tests/families/real.py

# llama.cpp's converter imports sentencepiece.
test-gguf: .venv/installed-dev
	@test -f "$(LLAMA_CPP)/convert_hf_to_gguf.py" || { echo "error: set LLAMA_CPP to a checkout of llama.cpp"; exit 1; }
	$(BIN)/pip install --quiet --upgrade --target build/converter sentencepiece
	LLAMA_CPP="$(LLAMA_CPP)" PYTHONPATH=build/converter $(BIN)/pytest -s tests/published/llama_cpp.py

record-formats: .venv/installed-dev
	$(BIN)/pip install --quiet --upgrade --no-deps --target build/packers auto-gptq==0.7.1 autoawq==0.2.9 \
	    nvidia-modelopt==0.49.0 omegaconf antlr4-python3-runtime==4.9.3 'pulp<4' nvidia-ml-py
	$(BIN)/python tests/published/record.py build/packers

test-compile: .venv/installed-dev
	$(BIN)/pytest tests/cuda/matrix.py

# Triton 3.6's interpreter needs an older NumPy.
.venv-triton/installed: $(SOURCES)
	$(PYTHON) -m venv .venv-triton
	.venv-triton/bin/pip install --quiet -e '.[dev]' 'triton==3.6.*' 'numpy<2.4'
	touch $@

test-triton: .venv-triton/installed
	.venv-triton/bin/pytest -n 2 --dist loadfile --no-loadscope-reorder tests/cuda

# $(call emulate,ISA,CMAKE FLAGS,EMULATOR)
define emulate
	cmake -S tests/plugins/emulated -B build/$(1) $(2)
	cmake --build build/$(1) --parallel 2
	REPLAYER="$(3) build/$(1)/replayer" REPLAYER_ISA=$(1) $(BIN)/python -m pytest \
	    -p tests.plugins.emulated.native -k 'not reference and not probe' \
	    tests/plugins/test_cpu_linear.py tests/graphs/test_backends.py tests/graphs/test_equal_bits.py
endef
ARM := -DCMAKE_SYSTEM_NAME=Linux -DCMAKE_SYSTEM_PROCESSOR=aarch64 \
    -DCMAKE_CXX_COMPILER=aarch64-linux-gnu-g++

test-neon: .venv/installed-dev
	$(call emulate,neon,$(ARM),qemu-aarch64 -cpu neoverse-n1)

test-simde: .venv/installed-dev
	$(call emulate,avx512,$(if $(SIMDE),-DSIMDE="$(SIMDE)"),)

# An environment of its own, as Python must be started with the sanitizer's library. It leaks at exit.
SANITIZE := -fsanitize=address -fno-omit-frame-pointer -g
.venv-asan/installed: $(SOURCES)
	$(PYTHON) -m venv .venv-asan
	CXXFLAGS="$(SANITIZE)" .venv-asan/bin/pip install --quiet --no-compile -e '.[dev]'
	touch $@

test-asan: .venv-asan/installed
	LD_PRELOAD="$$($(CXX) -print-file-name=libasan.so) $$($(CXX) -print-file-name=libstdc++.so)" \
	    ASAN_OPTIONS=detect_leaks=0 .venv-asan/bin/pytest --capture=sys tests/plugins \
	    tests/graphs/test_backends.py tests/graphs/test_equal_bits.py tests/engine/test_core.py

# For a GPU host with no network: run this elsewhere, and carry wheels/ there with the checkout.
HOST_PYTHON ?= 3.12
gpu-wheels:
	$(PYTHON) -m pip download --quiet --no-deps --only-binary :all: --dest wheels \
	    --python-version $(HOST_PYTHON) --platform manylinux2014_x86_64 \
	    --platform manylinux_2_31_x86_64 'llguidance>=1.7' msgspec xxhash

# Likewise: carry excerpt/ there, and gpu-check finds it.
MODEL ?= HuggingFaceTB/SmolLM2-135M-Instruct
EXCERPT ?= excerpt
gpu-excerpt: .venv/installed-base
	$(BIN)/python -m tools.selftest.excerpt "$(MODEL)" "$(EXCERPT)"

# Runs from the bare checkout, on the host's own torch, Triton, cuda-python and CuPy.
REPORT ?= selftest.json
# The wheels are for that host's Python, so one that has its own packages must not see them.
SITE = $(shell $(PYTHON) -c 'import llguidance, msgspec, xxhash' 2>/dev/null || echo ":$(CURDIR)/build/site")
BARE = PYTHONPATH="$(CURDIR)$(SITE)$${PYTHONPATH:+:$$PYTHONPATH}" $(PYTHON)
gpu-check:
	@for wheel in $(wildcard wheels/*.whl); do $(PYTHON) -m zipfile -e $$wheel build/site; done
	@$(BARE) -c 'import llguidance, msgspec, xxhash' || { echo "error: install llguidance, msgspec and xxhash, or bring what 'make gpu-wheels' fetches"; exit 1; }
	$(BARE) -m tools selftest --backend cuda --json "$(REPORT)" \
	    $(if $(wildcard $(EXCERPT)/config.json),--checkpoint "$(abspath $(EXCERPT))") $(SELFTEST)

clean:
	rm -rf .venv .venv-triton .venv-asan build dist wheels excerpt
