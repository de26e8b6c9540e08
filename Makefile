SHELL := bash
PYTHON ?= python3
VENV ?= .venv
TORCH_INDEX ?= https://download.pytorch.org/whl/cpu
PIP = "$(VENV)/bin/python" -m pip
GPU = $(wildcard $(VENV)/gpu)
REQUIREMENTS = requirements$(if $(GPU),-gpu).txt
# On Linux, PyPI's torch brings 2.7 GB of CUDA libraries, which are of no use without an NVIDIA GPU.
CPU_TORCH = $(if $(GPU),,$(shell test "$$(uname)" = Linux && ! nvidia-smi -L >/dev/null 2>&1 && sed -n 's/^torch==.*/&+cpu/p' requirements.txt))
# A venv's scripts hold its absolute path, so one that was copied or moved is installed again.
MOVED = $(shell cd "$(VENV)" 2>/dev/null && test -s installed && test "$$(cat installed)" != "$$(pwd -P)" && echo yes)

# Three processes keep two cores busy, since tests also wait for servers and schedules.
PYTEST = pytest --numprocesses 3 --dist loadfile --no-loadscope-reorder
LINT = ruff check . && ruff format --check . && mypy && lint-imports

# DVC's stages call the `python` that is first on PATH.
export PATH := $(if $(filter /%,$(VENV)),,$(CURDIR)/)$(VENV)/bin:$(PATH)
export DO_NOT_TRACK ?= 1
export MLFLOW_DISABLE_TELEMETRY ?= true

.PHONY: run test test-all lint docs serve mlflow install install-gpu install-games repository lock moved

run: $(VENV)/installed repository ## Train, evaluate and report, doing only what is out of date
	@before=$$(cksum dvc.lock 2>/dev/null); \
	MAGE_MAKE_PID=$$PPID dvc repro && python -m mage_pipeline.stages show && \
	if [ "$$before" = "$$(cksum dvc.lock)" ]; then printf '\nNothing to do: these results are up to date.\n'; fi

test: install ## Run the tests that are quick and need no extra, with the linters beside them
	@{ $(LINT); } & $(PYTEST) $(ARGS); tests=$$?; wait $$! || { echo 'The linters failed: run `make lint`.'; exit 1; }; exit $$tests

test-all: install-games test ## Also run the slowest tests, and those of Ray, the browser, the games' extras and vLLM
	@$(PYTEST) -m 'extra or slow'
	@.ci/vllm

lint: install
	@$(LINT)

serve: $(VENV)/installed repository ## Run Prefect's server and a worker at http://127.0.0.1:4200, with the nightly league scheduled
	@exec mage-pipeline serve $(ARGS)

mlflow: $(VENV)/installed ## Browse the runs at http://127.0.0.1:5000
	@python -m mage_pipeline.stages relocate
	@mlflow ui --host 127.0.0.1 --backend-store-uri sqlite:///outputs/mlflow.db

docs: install ## Write the tables of docs/params.md from the models
	@python -m docs.params

install: $(VENV)/tools ## Add the test tools, Ray and TRL to what a run needs

repository: # DVC needs one, and a downloaded archive has none.
	@git rev-parse --git-dir >/dev/null 2>&1 || git init --quiet

install-gpu: ## Switch this venv to CUDA's torch, with vLLM
	@rm -f "$(VENV)/installed"
	@$(MAKE) --no-print-directory install GPU=yes
	@touch "$(VENV)/gpu"

install-games: $(VENV)/games ## Add the games that need an extra, and other libraries' games

install-%: $(VENV)/installed ## Add one extra, as in `make install-axelrod`
	$(PIP) install --constraint $(REQUIREMENTS) --editable '.[$*]'

$(VENV)/games: $(VENV)/installed
	$(PIP) install --constraint $(REQUIREMENTS) --editable '.[games]'
	$(PIP) install reasoning-gym==0.1.23 && $(PIP) install --no-deps gem-llm==0.1.0  # GEM's own pins conflict with ours.
	@touch "$@"

$(VENV)/tools: $(VENV)/installed
	$(PIP) install --requirement $(REQUIREMENTS)
	@touch "$@"

$(VENV)/installed: $(REQUIREMENTS) pyproject.toml $(if $(MOVED),moved)
	@$(PYTHON) -c 'import sys; sys.exit(sys.version_info < (3, 11) and "Python 3.11 or newer is needed: make PYTHON=python3.11")'
	test -x "$(VENV)/bin/pip" -a -z "$(MOVED)" || $(PYTHON) -m venv "$(VENV)"
	$(if $(MOVED),$(PIP) install --force-reinstall --no-deps pip $$($(PIP) freeze --exclude torch | grep -Fixf $(REQUIREMENTS)))
	@test -z "$(CPU_TORCH)" || $(PIP) install --no-deps $(CPU_TORCH) 2>/dev/null \
		|| $(PIP) install --no-deps --index-url "$(TORCH_INDEX)" --retries 1 --timeout 15 $(CPU_TORCH) 2>/dev/null \
		|| echo "Neither pip's sources nor TORCH_INDEX gave $(CPU_TORCH), so torch comes with its CUDA libraries."
	$(PIP) install --constraint $(REQUIREMENTS) --editable '.$(if $(GPU),[vllm])'
	@cd "$(VENV)" && pwd -P > installed

lock: install ## Pin the packages that are installed, and a GPU set to match, after a change to pyproject.toml
	@test ! -e "$(VENV)/gpu" -a ! -e "$(VENV)/games" || { echo 'Lock from a venv without the GPU set or the games.'; exit 1; }
	python -m pip install --editable '.[dev]'
	{ echo '# Written by `make lock`.'; python -m pip freeze --exclude-editable | sed 's/+cpu$$//' | grep -Eiv '^(nvidia-|cuda-|triton)'; } > requirements.txt
	cp requirements.txt requirements-gpu.txt
	uv pip compile --quiet pyproject.toml --extra dev --extra vllm --python-platform x86_64-manylinux_2_34 \
		--no-annotate --custom-compile-command 'make lock' --output-file requirements-gpu.txt
