import re
import subprocess
import sys

import pytest
import skimage.data
from PIL import Image

from tests.conftest import ROOT

# Not the astronaut: ResNet-50's two best classes for it are 0.007 apart, which is within FP16's rounding.
PHOTOGRAPHS = ("camera", "chelsea", "coffee", "rocket")


def sample(name, *arguments):
    return subprocess.run(
        [sys.executable, ROOT / "samples" / name, *arguments], check=True, capture_output=True, text=True
    ).stdout


def test_the_sum_sample():
    assert sample("elementwise_sum.py").count("equals NumPy") == 2


@pytest.mark.slow
@pytest.mark.parametrize("model", ["resnet18", "resnet50"])
def test_trained_resnets_classify_photographs_as_onnx_runtime_does(zoo, model, tmp_path):
    for name in PHOTOGRAPHS:
        Image.fromarray(getattr(skimage.data, name)()).save(tmp_path / f"{name}.png")
    printed = sample("classify.py", zoo(model), *sorted(tmp_path.iterdir()))
    results = re.findall(r"class (\d+) \(ONNX Runtime: (\d+)\), plain SQNR ([\d.]+)", printed)
    assert len(results) == len(PHOTOGRAPHS)
    assert all(ours == theirs and float(sqnr) >= 50 for ours, theirs, sqnr in results), printed
    assert 281 <= int(results[1][0]) <= 285  # ImageNet's domestic cats.
