# Every target sets up what it needs in .venv.
PYTHON ?= python3
BIN := .venv/bin
PIP := $(BIN)/pip install --quiet --constraint constraints.txt
# Many tests wait for a timeout or a heartbeat, so more of them run at once than there are cores.
# They start hundreds of processes, each of which would compile psrt anew under PYTHONDONTWRITEBYTECODE.
PYTEST := $(BIN)/python -m compileall -q psrt && $(BIN)/python -m pytest -q --numprocesses=3 --dist=loadfile --no-loadscope-reorder

.PHONY: demo gpu-check gpu-wheels test test-slow test-long test-oldest lint wheel

demo: .venv/psrt.stamp
	$(BIN)/psrt demo

test: .venv/psrt.stamp .venv/dev.stamp
	$(PYTEST)

test-slow: .venv/psrt.stamp .venv/dev.stamp
	$(PYTEST) -m "slow and not long"

# Installs, sanitizer builds, Slurm, long outages and simulations, recipes, the oldest torch and other projects' trainers. CI leaves them out.
test-long: .venv/psrt.stamp .venv/trainers.stamp test-oldest
	$(PYTEST) -m long

# The parts that touch torch, with the oldest Python and torch that psrt supports. PyPI has only CUDA builds of that torch.
# They run in tests/, or forked workers would import the checkout's psrt, which has no native module.
OLDEST := build/oldest
test-oldest:
	test -d $(OLDEST) || micromamba create --quiet --yes --prefix $(OLDEST) --override-channels --channel conda-forge \
		python=3.10 pytorch-cpu=2.7 pip
	$(OLDEST)/bin/pip install --quiet . hypothesis psutil pytest pytest-timeout pytest-xdist
	cd tests && ../$(OLDEST)/bin/pytest -q --numprocesses=2 --dist=loadfile $(addprefix jobs/test_,api.py combinations.py release.py torch.py)

# A manylinux wheel in dist/, for the version of $(PYTHON). conda-forge's compiler links against a glibc as old as torch's.
DIST ?= dist
TOOLCHAIN := $(CURDIR)/build/toolchain
MACHINE := $(shell uname -m)
CONDA_PLATFORM := linux-$(patsubst x86_64,64,$(MACHINE))
wheel:
	test -d "$(TOOLCHAIN)" || micromamba create --quiet --yes --prefix "$(TOOLCHAIN)" --override-channels --channel conda-forge \
		gxx_impl_$(CONDA_PLATFORM) sysroot_$(CONDA_PLATFORM)=2.28
	rm -rf build/wheel
	$(PYTHON) -m venv build/wheel
	build/wheel/bin/pip install --quiet --constraint constraints.txt auditwheel build patchelf
	CXX="$(TOOLCHAIN)/bin/$(MACHINE)-conda-linux-gnu-g++" LDFLAGS="-static-libstdc++ -static-libgcc -Wl,--exclude-libs,ALL" \
		build/wheel/bin/python -m build --outdir build/wheel/raw .
	PATH="$(CURDIR)/build/wheel/bin:$$PATH" auditwheel repair --plat manylinux_2_28_$(MACHINE) --wheel-dir "$(DIST)" build/wheel/raw/*.whl

# This uses no .venv, but what $(PYTHON) has, and the wheels in $(WHEELS). docs/gpu.md lists the needs.
WHEELS ?= .whl
CHECKED := $(CURDIR)/build/gpu-check
INSTALL_CHECKED := $(PYTHON) -m pip install --quiet --no-index --no-deps --no-build-isolation --target "$(CHECKED)"
gpu-check: export PYTHONPATH := $(CHECKED)$(if $(PYTHONPATH),:$(PYTHONPATH))
gpu-check:
	rm -rf "$(CHECKED)"
	$(if $(wildcard $(WHEELS)/*.whl),$(INSTALL_CHECKED) $(WHEELS)/*.whl)
	$(INSTALL_CHECKED) --upgrade .
	$(PYTHON) tests/gpu/check.py $(OPTIONS)

# What gpu-check needs besides torch, NumPy and CuPy, for a machine without a network.
PYTHON_VERSION ?= $(shell $(PYTHON) -c "import sys; print(*sys.version_info[:2], sep='.')")
gpu-wheels:
	rm -f $(WHEELS)/*.whl
	$(PYTHON) -m pip download --quiet --dest $(WHEELS) --only-binary=:all: --python-version $(PYTHON_VERSION) \
		$(foreach glibc,2_28 2_17,--platform manylinux_$(glibc)_$(MACHINE)) --platform manylinux2014_$(MACHINE) \
		--constraint constraints.txt msgpack nanobind prometheus-client psutil pyzmq scikit-build-core tqdm

lint: .venv/psrt.stamp .venv/dev.stamp
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy

.venv/build.stamp: pyproject.toml constraints.txt
	$(PYTHON) -m venv .venv
	$(PIP) "pip>=25.1"
	$(PIP) --group build
	touch $@

.venv/dev.stamp: .venv/build.stamp .venv/psrt.stamp
	$(PIP) --group dev
	touch $@

.venv/trainers.stamp: .venv/dev.stamp
	$(PIP) --group trainers
	touch $@

.venv/psrt.stamp: .venv/build.stamp CMakeLists.txt $(shell find csrc -type f)
	PATH="$(CURDIR)/$(BIN):$$PATH" $(PIP) --no-build-isolation --config-settings=build-dir=.venv/build --editable .
	touch $@
