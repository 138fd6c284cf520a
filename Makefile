# Every target first sets up .venv. PYTHON creates it, and EXTRA (nvrtc, cu12 or cu13) overrides the choice of
# CUDA packages, which is cu12 where there is an NVIDIA driver and nvrtc elsewhere.
PYTHON ?= python3
EXTRA ?=
# For `make notebooks`: paths, or the starts of names, such as NOTEBOOKS="00 06". By default all.
NOTEBOOKS ?=

BIN := .venv/bin
# Two workers with one BLAS thread each: more threads would only fight over the same cores.
PYTEST := OMP_NUM_THREADS=1 OPENBLAS_NUM_THREADS=1 MKL_NUM_THREADS=1 $(BIN)/python -m pytest -n 2

.PHONY: help setup lab demo lint test test-slow refresh release-check notebooks ptx

help:
	@echo "make lab            open the notebooks in JupyterLab"
	@echo "make demo           stream a generation in the terminal"
	@echo "make lint           check formatting, style and types"
	@echo "make test           lint, then run the tests and the notebooks"
	@echo "make test-slow      run the long checks"
	@echo "make refresh        write every generated file that needs no GPU"
	@echo "make release-check  fail if a shipped figure, picture or PTX is stale"
	@echo "make notebooks      only execute the notebooks, and store their still pictures"
	@echo "make ptx            only compile what the lab ships for machines with no NVRTC"
	@echo "make setup          only create .venv and install into it"

setup:
	@$(PYTHON) scripts/set_up.py $(EXTRA)

lab: setup
	$(BIN)/python -m gpt2lab lab

demo: setup
	$(BIN)/python -m gpt2lab generate

lint: setup
	$(BIN)/ruff check
	$(BIN)/ruff format --check
	find kernels data \( -name '*.cu' -o -name '*.cuh' \) -exec $(BIN)/clang-format --dry-run -Werror {} +
	$(BIN)/python -m mypy
	$(BIN)/lint-imports

test: lint
	$(PYTEST) --dist worksteal -m "not slow" --nbmake tests notebooks --ignore notebooks/advanced

test-slow: setup
	$(PYTEST) -m slow
	$(PYTEST) --nbmake notebooks/advanced

refresh: setup
	$(BIN)/python -m scripts.index_kernels
	$(BIN)/python -m scripts.kernels_doc
	$(BIN)/python -m scripts.headlines
	$(BIN)/python -m scripts.estimate_errors
	$(BIN)/python -m scripts.ship_ptx
	$(BIN)/python -m scripts.execute_notebooks --stale

release-check: setup
	$(BIN)/python -m scripts.release_check

notebooks: setup
	$(BIN)/python -m scripts.execute_notebooks $(NOTEBOOKS)

ptx: setup
	$(BIN)/python -m scripts.ship_ptx
