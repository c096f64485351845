PYTHON ?= python3
BIN := .venv/bin
INSTALLED := .venv/.installed
TYPED := build/typed
PACKAGES := callbacks datamodules evaluation experiments lightning_modules mining sources

.PHONY: help setup demo data exp sweep test test-all typed lint bench docs

help:
	@echo 'make demo                          train and compare three small models on the toy world'
	@echo 'make data NAME=gqa                 download a data set'
	@echo 'make exp NAME=... ARGS="k=v ..."   train an experiment, or resume it'
	@echo 'make sweep NAME=... ARGS="k=v"     train an ablation over seeds, and compare it'
	@echo 'make test                          all tests but the slowest multi-process ones'
	@echo 'make test-all                      all tests'
	@echo 'make lint, make bench              ruff and mypy; benchmarks'
	@echo 'make docs                          write docs/reference/ from the code'
	@echo 'make setup                         only create .venv and install'

setup: $(INSTALLED)

$(INSTALLED): pyproject.toml constraints.txt
	test -x $(BIN)/pip || $(PYTHON) -m venv .venv
	$(BIN)/pip install --quiet --constraint constraints.txt --editable '.[dev]'
	$(BIN)/pip install --quiet --constraint constraints.txt --no-deps torchscale  # an oracle in tests; it pins an old timm
	touch $@

demo: setup
	$(BIN)/compvqa demo $(ARGS)

data: setup
	$(BIN)/compvqa data $(or $(NAME),$(error Name a data set: make data NAME=gqa)) $(ARGS)

exp: setup
	$(BIN)/compvqa train $(or $(NAME),$(error Name an experiment: make exp NAME=gqa_lxmert_sups)) $(ARGS)

sweep: setup
	$(BIN)/compvqa sweep $(or $(NAME),$(error Name a sweep: make sweep NAME=sups_ablation)) $(ARGS)

PYTEST := OMP_NUM_THREADS=1 $(BIN)/pytest --numprocesses 2 --dist loadfile --no-loadscope-reorder

test: setup
	$(PYTEST) -m 'not slow' $(ARGS)

test-all: setup
	$(PYTEST) $(ARGS)

# mypy cannot follow the folder mapping in pyproject.toml, so it checks a package made of links.
typed:
	rm -rf $(TYPED)/compvqa && mkdir -p $(TYPED)/compvqa
	@ln -s $(foreach path,$(filter-out %/__pycache__,$(wildcard compvqa/*)) $(PACKAGES),"$(CURDIR)/$(path)") $(TYPED)/compvqa/

lint: setup typed
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	cd $(TYPED) && "$(CURDIR)/$(BIN)/mypy" --config-file "$(CURDIR)/pyproject.toml" --cache-dir "$(CURDIR)/.mypy_cache" compvqa

bench: setup
	$(BIN)/python benchmarks/bench.py $(ARGS)

docs: setup
	$(BIN)/python docs/reference/generate.py
