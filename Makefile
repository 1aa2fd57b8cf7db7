VENV ?= .venv
EXTRAS ?=
CACHE ?= $(HOME)/.cache/dla_toolkit
ZOO ?= $(CACHE)/zoo

BIN := $(VENV)/bin
TOOLKIT := $(BIN)/python -m dla_toolkit
PYTEST := $(BIN)/python -m pytest -q -n auto --maxprocesses 4
WITH_ZOO := DLA_TOOLKIT_ZOO=$(ZOO)
WITH_PACKAGES := DLA_TOOLKIT_ZOO_VENV=$(CACHE)/zoo-venv
ALONE := $(BIN)/pip install -q --no-deps --upgrade --target
DEMO := build/demo

.PHONY: demo test lint native zoo slow integrations oldest sanitize aarch64 install-check full benchmarks

demo:
	scripts/make_venv.sh $(VENV) $(EXTRAS)
	$(TOOLKIT) build-loadable -o $(DEMO)/sum.dla
	$(TOOLKIT) verify $(DEMO)/sum.dla
	$(BIN)/python samples/elementwise_sum.py
	$(TOOLKIT) example $(DEMO)
	$(TOOLKIT) build-loadable $(DEMO)/best.onnx --allow-host --precision int8 --calibration-data $(DEMO)/photos \
		-o $(DEMO)/best.dla
	$(TOOLKIT) verify $(DEMO)/best.dla --model $(DEMO)/best.onnx --data $(DEMO)/images
	$(TOOLKIT) predict $(DEMO)/best.dla $(DEMO)/street.png -o $(DEMO)/predictions

test:
	scripts/make_venv.sh $(VENV) test,$(EXTRAS)
	$(PYTEST) -m "not slow and not full"

lint:
	scripts/make_venv.sh $(VENV) lint,test,$(EXTRAS)
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports --no-cache
	git ls-files '*.cpp' '*.h' '*.cu' '*.cuh' | xargs $(BIN)/clang-format --dry-run --Werror

native:
	scripts/build_native.sh $(BIN)/python build/native .

# Stock models, exported by PyTorch in an environment of their own (about 6 GB). ZOO_MODELS=resnet18 picks some.
zoo:
	scripts/make_zoo.sh $(CACHE)/zoo-venv $(ZOO) $(ZOO_MODELS)

slow: zoo
	scripts/make_venv.sh $(VENV) test,$(EXTRAS)
	$(WITH_ZOO) $(PYTEST) -m "slow and not full"

# The adapters, against the real packages, which the zoo's environment lends them. .ci/run names GStreamer's.
integrations: zoo
	scripts/make_venv.sh $(VENV) test,$(EXTRAS)
	$(CACHE)/zoo-venv/bin/pip install -q --no-compile lap rapidocr
	$(WITH_PACKAGES) $(BIN)/python -m pytest -q -m "slow and not full" tests/integrations

# Python 3.10 and NumPy 1, as on JetPack 6.
oldest:
	scripts/make_oldest_venv.sh build/oldest
	build/oldest/bin/python -m pytest -q -n auto --maxprocesses 4 -m "not slow and not full"

sanitize:
	scripts/sanitize.sh

aarch64:
	scripts/test_aarch64.sh

install-check:
	scripts/test_install.sh

# CI, and what is too slow for it.
full:
	.ci/run
	$(ALONE) build/pytriton nvidia-pytriton==0.7.0 'numpy<2'
	$(WITH_ZOO) DLA_TOOLKIT_PYTRITON=build/pytriton $(PYTEST) -m full
	$(ALONE) build/oldest-ultralytics ultralytics==8.4.30
	$(WITH_PACKAGES) PYTHONPATH=build/oldest-ultralytics $(BIN)/python -m pytest -q tests/integrations/test_ultralytics.py
	scripts/sanitize.sh --full

# The peers and the estimate for Arm also need: apt install libdnnl2 llvm g++-11-aarch64-linux-gnu
benchmarks: zoo
	scripts/make_venv.sh $(VENV) benchmarks,test,$(EXTRAS)
	$(CACHE)/zoo-venv/bin/pip install -q --no-compile aimet-onnx
	$(WITH_ZOO) $(BIN)/python -m benchmarks --write
