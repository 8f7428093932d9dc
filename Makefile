PYTHON ?= python3
BIN := .venv/bin
INSTALLED := .venv/installed

.PHONY: install demo test lint format bench estimate gpu-check export-check soak slurm-check pins

install: $(INSTALLED)

$(INSTALLED): pyproject.toml constraints.txt .python-version
	$(PYTHON) -m venv --clear .venv
	$(BIN)/pip install --quiet --constraint constraints.txt --build-constraint constraints.txt --editable '.[dev]'
	@# What an install without transformers gets. It lies apart, since transformers refuses it.
	$(BIN)/pip install --quiet --upgrade --no-deps --target .venv/tokenizers_1 tokenizers==1.0.1
	touch $@

# Resolves the latest release of every dependency, and pins the whole closure.
pins:
	$(PYTHON) -m venv --clear .venv
	$(BIN)/pip install --quiet --editable '.[dev]'
	{ echo '# Written by `make pins`: the versions that development and CI use.'; \
	  $(BIN)/pip freeze --all --exclude-editable --exclude pip; } > constraints.txt

demo: $(INSTALLED)
	@PATH="$(CURDIR)/$(BIN):$$PATH" sh example/demo.sh

test: $(INSTALLED)
	$(BIN)/pytest -q --numprocesses 2 --dist worksteal

lint: $(INSTALLED)
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

format: $(INSTALLED)
	$(BIN)/ruff format .
	$(BIN)/ruff check --fix .
	$(BIN)/finetune keys > docs/config.md

bench: $(INSTALLED)
	$(BIN)/python -m benchmarks.compare $(ARGS)

estimate: $(INSTALLED)
	$(BIN)/python -m benchmarks.estimate $(ARGS)

soak: $(INSTALLED)
	$(BIN)/python -m tests.integration.soak

# Needs root on Debian: it installs Slurm, and runs example/slurm.sh under it on this machine.
slurm-check: $(INSTALLED)
	PATH="$(CURDIR)/$(BIN):$$PATH" $(BIN)/python -m tests.integration.slurm_check

# Needs micromamba, for conda-forge's llama.cpp.
export-check: $(INSTALLED)
	test -d .venv/llama || micromamba create -y -q -p .venv/llama -c conda-forge 'llama.cpp=*=cpu*'
	$(BIN)/pip install --quiet --no-deps mistral-inference==1.6.0
	PATH="$(CURDIR)/.venv/llama/bin:$$PATH" $(BIN)/pytest -q tests/integration/export_check.py

# Uses the Python at hand when nothing is installed, as on a GPU machine without a network.
gpu-check: RUN = $(if $(wildcard $(INSTALLED)),$(BIN)/python,$(PYTHON))
gpu-check:
	$(RUN) -m benchmarks.gpu $(ARGS)
