#!/usr/bin/env bash
# Usage: [PYTHON=python3] test_gpu.sh [PYTEST_OPTION...]
# On a machine with an NVIDIA GPU: builds in place, runs every test that uses CUDA on the real driver, and runs the
# kernels and GPU submits again under compute-sanitizer. The Python needs our dependencies, CMake, ninja, pybind11,
# the test extra, pytest-xdist, cuda-bindings, PyTorch for CUDA and CuPy.
set -euo pipefail
cd "$(dirname "$0")/.."
python=$(command -v "${PYTHON:-python3}")
export PYTHONPATH=$PWD${PYTHONPATH:+:$PYTHONPATH}

"$python" -c "import cuda.bindings, cupy, torch"  # Or their tests would be skipped.
scripts/build_native.sh "$python" build/gpu . -DDLA_WARNINGS_AS_ERRORS=OFF
# Those two folders use no CUDA, and import more packages.
pytest=("$python" -m pytest --gpu -q -n auto --maxprocesses 8 --ignore tests/evaluate --ignore tests/predict)
"${pytest[@]}" -m "not full" "$@"

# The tests provoke failing driver calls on purpose, so only faults in memory count. Backtraces of the host would keep
# Python's frames, and with them arrays that a test expects to be freed.
compute-sanitizer --tool memcheck --error-exitcode 1 --target-processes all --report-api-errors no \
  --show-backtrace device \
  "${pytest[@]}" tests/cuda/test_{packing,frames,submit,libraries}.py -k "not 4_gb and not pytorch_sample" "$@"
