PYTHON ?= python3
BIN := .venv/bin
INSTALLED := .venv/installed
NPM := $(BIN)/python scripts/node.py npm --silent
PAGE := examples/web/dist/main.js
NODE_CLIENTS := tests/node/node_modules/.installed

.PHONY: demo web test test-unit lint stubs docs chaos fuzz bench installs

demo: $(INSTALLED)
	$(BIN)/python examples/demo.py $(if $(MODEL),--model "$(MODEL)") $(if $(CONFIG),--config "$(CONFIG)")

web: $(PAGE)
	$(BIN)/python examples/web/run.py $(if $(MODEL),--model "$(MODEL)") $(if $(CONFIG),--config "$(CONFIG)")

test: $(INSTALLED) $(PAGE) $(NODE_CLIENTS)
	$(BIN)/pytest -q -n 3 --dist worksteal

test-unit: $(INSTALLED)
	$(BIN)/pytest -q -n 2 --dist worksteal tests/unit

lint: $(INSTALLED) $(PAGE) $(NODE_CLIENTS)
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports --no-cache
	$(NPM) --prefix examples/web run lint
	$(NPM) --prefix tests/node run lint
	$(BIN)/python scripts/stubs.py --check
	$(BIN)/python scripts/reference.py --check

stubs: $(INSTALLED)
	$(BIN)/python scripts/stubs.py

docs: $(INSTALLED)
	$(BIN)/python scripts/reference.py

installs: $(INSTALLED)
	$(BIN)/pytest -q tests/installs.py

chaos: $(INSTALLED)
	$(BIN)/pytest -q -s tests/faults/test_chaos.py --patience 14400 -o faulthandler_timeout=0 \
		--chaos-seed $(or $(SEED),1) --chaos-turns $(or $(TURNS),2000)

fuzz: $(INSTALLED)
	$(BIN)/pytest -q -n 2 --dist worksteal --hypothesis-profile long --fuzz-rounds 500 --thorough \
		tests/unit/test_fuzzed_parsers.py tests/integration/test_fuzzed_requests.py \
		tests/faults/test_every_commit.py tests/integration/test_steering.py

bench: $(INSTALLED)
	$(BIN)/python bench/run.py $(ONLY)

$(PAGE): examples/web/node_modules/.installed $(wildcard examples/web/src/*)
	$(NPM) --prefix examples/web run build

%/node_modules/.installed: %/package.json | $(INSTALLED)
	$(NPM) --prefix $* --loglevel error install
	touch $@

# The link gives mypy a folder that is named after the package.
$(INSTALLED): pyproject.toml constraints.txt
	@$(PYTHON) -c 'import sys; sys.exit(sys.version_info < (3, 11) and "Python 3.11 or later is needed: set PYTHON=")'
	$(PYTHON) -m venv .venv
	$(BIN)/python -m pip install --quiet --disable-pip-version-check -c constraints.txt -e '.[dev]'
	mkdir -p .venv/src
	ln -sfn ../.. .venv/src/turngate
	touch $@
