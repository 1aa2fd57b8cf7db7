#!/usr/bin/env bash
# Usage: make_zoo.sh VENV FOLDER [NAME...]
# Exports the stock models that FOLDER lacks. The trained ResNets come from huggingface.co.
set -euo pipefail
venv=$1
shift
packages="torch==2.14.1 torchvision==0.29.1 timm onnx onnxscript onnxslim onnxruntime scikit-image ultralytics"
if ! grep -qsxF "$packages" "$venv/installed"; then
  python3 -m venv "$venv"
  "$venv/bin/pip" install -q --no-compile $packages
  # Ultralytics asks for the OpenCV that needs a display's libraries.
  "$venv/bin/pip" install -q --no-deps --force-reinstall opencv-python-headless
  echo "$packages" >"$venv/installed"
fi
"$venv/bin/python" -W ignore "$(dirname "$0")/export_zoo.py" "$@"
