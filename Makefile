PYTHON ?= python3
DJANGO ?= Django
CELERY ?= celery
VENV ?= .venv
BIN := $(VENV)/bin

.PHONY: demo test lint docs chaos bench clean

demo: .venv-demo/ready
	@exec .venv-demo/bin/python -m testproject.demo

test: $(VENV)/ready
	$(BIN)/python -m tests $(ARGS)

lint: $(VENV)/ready
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

docs: $(VENV)/ready
	$(BIN)/sphinx-build -q -W --keep-going docs build/docs

chaos: $(VENV)/ready
	$(BIN)/python -m tests.chaos $(ARGS)

bench: .venv-bench/ready
	.venv-bench/bin/python -m tests.bench $(ARGS)

clean:
	rm -rf .venv* .tox build dist *.egg-info testproject/*.sqlite3*

# The driver for MySQL has to be compiled, so the rest goes ahead without it.
MYSQL = pip install -q mysqlclient 2>/dev/null || echo "Left out: mysqlclient, which needs a compiler and libmariadb-dev."

$(VENV)/ready: Makefile setup.cfg tests/requirements.txt
	$(PYTHON) -m venv $(VENV)
	$(BIN)/pip install -q "$(DJANGO)" "$(CELERY)" -e . -r tests/requirements.txt
	@# Without its dependencies, since it caps the version of Django.
	$(BIN)/pip install -q --no-deps django-celery-beat
	@$(BIN)/$(MYSQL)
	@touch $@

.venv-demo/ready: setup.cfg
	$(PYTHON) -m venv .venv-demo
	.venv-demo/bin/pip install -q -e ".[describe]"
	@touch $@

.venv-bench/ready: setup.cfg tests/bench/requirements.txt
	@$(PYTHON) -c 'import sys; sys.version_info >= (3, 12) or sys.exit("A peer needs Django 6: make bench PYTHON=python3.12")'
	$(PYTHON) -m venv .venv-bench
	.venv-bench/bin/pip install -q -e ".[postgres]" -r tests/bench/requirements.txt
	@touch $@
