PYTHON ?= python3

.PHONY: demo test tutorials lint gpu

demo: .venv/installed
	.venv/bin/sae-lens-transcoders demo

test: .venv/installed .venv-tl3/installed
	.venv/bin/pytest -n 2
	.venv-tl3/bin/python -m pytest -n 2 $(addprefix tests/,models transcoders replacement features graphs evaluation decisions)

# On small real models, which it downloads.
tutorials: .venv/installed
	PATH="$(CURDIR)/.venv/bin:$$PATH" TUTORIAL_SIZE=0.05 jupyter execute tutorials/*.ipynb

# All that needs a GPU, in the active environment: pip install '.[dev]' there first.
# TEXT=prose.jsonl adds whole runs, and PAIRS=pairs.jsonl a graph on real weights. Both download a model.
gpu:
	$(PYTHON) -m pytest -m gpu
	$(STEP) --d_model 4096 --d_sae 163840 --k 250 --tokens 4096
	$(FUSED) $(STEP) --d_model 4096 --d_sae 163840 --k 250 --tokens 4096
	$(STEP) --d_model 4096 --d_sae 163840 --k 250 --tokens 4096 --relu
	$(STEP) --d_model 768 --d_sae 24576 --k 64 --tokens 4096
	$(FUSED) $(STEP) --d_model 768 --d_sae 24576 --k 64 --tokens 4096
	$(STEP) --d_model 2560 --d_sae 25600 --k 250 --tokens 1024
	$(PYTHON) benchmarks/cross_layer_step.py --device cuda --d_sae 16384 --tokens 4096 \
		$(if $(LLAMASCOPIUM_PYTHON),,--sides ours tied)
	$(PYTHON) benchmarks/graph_release.py --device cuda --d_sae 163840 $(if $(PAIRS),--pairs $(PAIRS))
	$(if $(TEXT),$(PYTHON) benchmarks/whole_run.py $(TEXT) --tokens 1048576)
	for dtype in float32 bfloat16; do for script in inference interventions; do \
		$(PYTHON) benchmarks/$$script.py --device cuda --dtype $$dtype || exit; done; done
gpu: STEP = $(PYTHON) benchmarks/train_step.py --device cuda
gpu: FUSED = SAE_LENS_TRANSCODERS_FUSED_ADAM=1 SAE_LENS_TRANSCODERS_FUSED_TOP_K=1

lint: .venv/installed
	.venv/bin/ruff check .
	.venv/bin/ruff format --check .
	.venv/bin/mypy
	.venv/bin/lint-imports --no-cache

.venv/installed: pyproject.toml
	$(PYTHON) -m venv --clear .venv
	.venv/bin/pip install --quiet --editable '.[dev]' 'transformer-lens>=4'
	touch $@

# TransformerLens 3, the last with HookedTransformer, in front of the first environment's packages.
.venv-tl3/installed: .venv/installed
	$(PYTHON) -m venv --clear .venv-tl3
	echo $(CURDIR)/.venv/lib/python*/site-packages > $$(echo .venv-tl3/lib/python*/site-packages)/first.pth
	.venv-tl3/bin/pip install --quiet --editable . 'transformer-lens<4' 'transformers<5.24'
	touch $@
