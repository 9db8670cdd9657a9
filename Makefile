PYTHON ?= python3
# Installed before anything else, because an open range would bring the newest and largest build.
TORCH ?= torch==2.13.0

.PHONY: demo test lint

demo: .venv/installed
	.venv/bin/sae-lens-transcoders demo

test: .venv/installed .venv-tl3/installed
	.venv/bin/pytest -n 2
	.venv-tl3/bin/pytest -n 2 tests/test_sites.py tests/test_splice.py tests/test_evaluation.py \
		tests/test_interventions.py tests/test_explain.py tests/test_listed.py

lint: .venv/installed
	.venv/bin/ruff check .
	.venv/bin/ruff format --check .
	.venv/bin/mypy

# The second environment has TransformerLens 3, the last with HookedTransformer.
.venv/installed: LENS = transformer-lens>=4
.venv-tl3/installed: LENS = transformer-lens<4

%/installed: pyproject.toml
	$(PYTHON) -m venv $*
	$*/bin/pip install --quiet '$(TORCH)'
	$*/bin/pip install --quiet --editable '.[dev]' '$(LENS)'
	touch $@
