PYTHON ?= python3
BIN := .venv/bin
UV := .venv-uv/bin/uv

.PHONY: demo test check pins peers

demo: .venv/installed
	$(BIN)/learnscope demo

test: .venv/installed
	OMP_NUM_THREADS=1 $(BIN)/pytest -n auto --maxprocesses 4 --dist worksteal

check: .venv/installed
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

# uv has its own environment, so the only prerequisite is Python.
$(UV):
	$(PYTHON) -m venv .venv-uv
	.venv-uv/bin/python -m pip install --quiet uv==0.14.1

.venv/installed: pyproject.toml requirements-dev.txt | $(UV)
	$(UV) venv --quiet --allow-existing .venv
	$(UV) pip install --quiet --python .venv --exact --compile-bytecode -r requirements-dev.txt -e .
	touch $@

# Update requirements-dev.txt to the latest release of each library.
pins: | $(UV)
	$(UV) pip compile --quiet pyproject.toml --all-extras --group dev --universal --upgrade \
		--no-annotate --custom-compile-command "make pins" -o requirements-dev.txt

# The tools that benchmarks/ compares against, in a separate environment.
peers: | $(UV)
	$(UV) venv --quiet --allow-existing .venv-peers
	$(UV) pip install --quiet --python .venv-peers -c requirements-dev.txt torch transformers \
		datasets accelerate peft scipy jaxtyping ml_dtypes natsort petname simple-parsing torchopt \
		pillow wonderwords einconv opt_einsum einops scikit-learn
	$(UV) pip install --quiet --python .venv-peers --no-deps bergson==2.5.1 kronfluence==1.0.1 \
		minicons==0.3.39
