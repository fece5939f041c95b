PYTHON ?= python3
# The newest Python for which every dependency has a wheel. ONNX Runtime has none for 3.15.
NEWEST_PYTHON ?= python3.14
BIN := .venv/bin
UV := $(BIN)/uv --quiet
RUNTIME_EXTRAS := compression local-model otlp postgres
TEST_PACKAGES := anthropic boto3 google-genai hypothesis playwright psutil 'pytest>=8.2' pytest-xdist
# Not the whole suite, but a fast subset that imports every module and uses every required dependency.
COMPATIBILITY_TESTS := -n auto @.ci/compatibility-tests.txt

.PHONY: demo test test-lowest test-newest test-prometheus3 lint docs

demo: .venv/run
	$(BIN)/llmguard demo

test: .venv/dev
	$(BIN)/pytest -n auto $(ARGS)

# The lowest version of each dependency that pyproject.toml allows, which includes version 2 of the OpenAI SDK.
test-lowest: .venv/dev
	$(UV) venv --clear --python $(BIN)/python .venv-lowest
	$(UV) pip compile --python .venv-lowest --resolution lowest-direct --only-binary :all: \
		$(addprefix --extra=,$(RUNTIME_EXTRAS)) pyproject.toml > .venv-lowest/requirements.txt
	$(UV) pip install --python .venv-lowest --requirement .venv-lowest/requirements.txt --editable . $(TEST_PACKAGES)
	.venv-lowest/bin/pytest $(COMPATIBILITY_TESTS)

# A built wheel is checked with no extras first, so that no extra or test package hides a missing dependency.
test-newest: .venv/dev
	$(UV) venv --clear --python $(NEWEST_PYTHON) .venv-newest
	$(UV) build --wheel --out-dir .venv-newest/dist
	$(UV) pip install --python .venv-newest .venv-newest/dist/*.whl
	.ci/check-installation .venv-newest
	$(UV) pip install --python .venv-newest $(addprefix --extra=,$(RUNTIME_EXTRAS)) --requirement pyproject.toml $(TEST_PACKAGES)
	.venv-newest/bin/pytest $(COMPATIBILITY_TESTS)

# The alert rules and the dashboards' queries. `.ci/run` unpacks Prometheus 3.
test-prometheus3: export PATH := $(CURDIR)/.ci/tools/prometheus3/usr/bin:$(PATH)
test-prometheus3: .venv/dev
	promtool --version | grep '^promtool, version 3\.'
	$(BIN)/pytest -n auto tests/alerting/test_rules.py tests/alerting/test_dashboards.py

lint: .venv/dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

docs: .venv/dev
	$(BIN)/mkdocs build --strict

.venv/run: pyproject.toml
	$(PYTHON) -m venv .venv
	$(BIN)/pip install --quiet --editable .
	touch $@

.venv/dev: .venv/run
	$(BIN)/pip install --quiet --editable '.[dev,test-frameworks,test-sdks]'
	touch $@
