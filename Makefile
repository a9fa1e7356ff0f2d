PYTHON ?= python3

# `make demo` has an environment of its own, with the GPU extra only where there is a driver.
DEMO_EXTRA := $(shell $(PYTHON) -c "import ctypes; ctypes.CDLL('libcuda.so.1'); print('[cu12]')" 2>/dev/null)

# The install compiles no bytecode, so without this every process would compile torch anew.
unexport PYTHONDONTWRITEBYTECODE

.PHONY: demo test optional-tests report-tests lint packaging platforms versions stress accuracy bench generated gpu-report gpu-publish clean

demo: .venv-demo/ready
	.venv-demo/bin/python examples/demo.py

.venv-demo/ready: pyproject.toml
	$(PYTHON) -m venv .venv-demo
	.venv-demo/bin/pip install --quiet --editable ".$(DEMO_EXTRA)"
	touch $@

.venv/ready .venv-oldest/ready .venv-newest/ready: pyproject.toml tools/install.py
	$(PYTHON) -m tools.install $(@D)
	touch $@

PYTEST = pytest -q -rfEs -n auto --maxprocesses 8 --dist worksteal

# With a GPU, the first run uses it and the second covers the simulated device.
test: .venv/ready
	.venv/bin/$(PYTEST)
	$(if $(DEMO_EXTRA),.venv/bin/$(PYTEST) --simulate -m "simulated and not (slow or report)")

# The tests that `make test` skips without an OpenCL driver or the hub. Here they may not skip.
optional-tests: .venv/ready
	.venv/bin/$(PYTEST) --require-all -m "(opencl or hub) and not slow"

# A rehearsal of `make gpu-report`, and checks of the peers that it times.
report-tests: .venv/ready
	.venv/bin/$(PYTEST) --simulate -m report tests/tools

lint: .venv/ready
	.venv/bin/ruff check .
	.venv/bin/ruff format --check .
	.venv/bin/mypy
	.venv/bin/lint-imports --no-logo

packaging: .venv/ready
	.venv/bin/pytest -q -m packaging tests/project/test_packaging.py

platforms: .venv/ready
	.venv/bin/pytest -q -rfEsP -n 2 --dist loadgroup -m "platforms and not slow" tests/platforms

# The torch, JAX and release tests on the oldest supported versions, and on the newest.
versions: versions-oldest versions-newest

versions-%: .venv-%/ready
	.venv-$*/bin/$(PYTEST) tests/arrays tests/frameworks tests/release tests/torch \
		tests/reductions/test_torch.py tests/reductions/test_jax_and_dask.py \
		tests/project/test_examples.py tests/project/test_minilm_example.py

stress: .venv/ready
	.venv/bin/pytest -q -m slow --real-nvrtc

accuracy: .venv/ready
	.venv/bin/python -m tools.accuracy $(NAMES)

# OpenVINO is only a peer here. Without its dependencies it brings no telemetry.
bench: .venv/ready
	.venv/bin/pip install --quiet --no-deps openvino
	.venv/bin/python -m tools.bench $(SECTIONS)

# The op reference, its gallery, the type stubs and the list of public names.
generated: .venv/ready
	.venv/bin/python -m tools.reference
	.venv/bin/python -m tools.stubs
	.venv/bin/python -m tools.public_api

# Uses the Python on PATH as it is: no environment, no install, no network.
# STAGES is `first` (the default), `second`, `third`, or the names of stages.
gpu-report:
	$(PYTHON) -m tools.gpu_report --out="$(OUT)" $(STAGES) $(if $(LIMIT),--limit=$(LIMIT)) $(if $(SIMULATE),--simulate)

gpu-publish: .venv/ready
	.venv/bin/python -m tools.gpu_report.publish $(REPORT)

clean:
	rm -rf .venv .venv-demo .venv-oldest .venv-newest build dist
