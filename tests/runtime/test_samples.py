import subprocess
import sys

import pytest

from tests.conftest import ROOT


@pytest.mark.slow
@pytest.mark.parametrize(("name", "said"), [("both_cores", "Every result equals"), ("two_models", "core 1")])
def test_the_sample_runs_with_no_arguments_and_checks_its_own_results(name, said):
    path = ROOT / "samples" / f"{name}.py"
    done = subprocess.run([sys.executable, path], capture_output=True, text=True, timeout=300)
    assert done.returncode == 0, done.stdout + done.stderr
    assert said in done.stdout
