"""python -m benchmarks [NAME...] [--write]: runs benchmarks, and puts each section on the page that has it."""

import argparse
import importlib
import os
import platform
import re
from pathlib import Path
from types import ModuleType

from benchmarks.places import ROOT, TRAINED_VARIABLE
from dla_toolkit.onnx_session import silence_telemetry

PAGES = [ROOT / name for name in ("docs/performance.md", "benchmarks/README.md")]
_SECTION = re.compile(r"<!-- benchmark (\w+) -->\n.*?<!-- end -->", re.DOTALL)
NEEDS_A_GPU = {"gpu"}
NEED_TRAINED_MODELS = {"int8_tasks", "int8_ablation", "predictor_accuracy"}


def machine() -> str:
    model = re.search(r"model name\s*: (.+)", Path("/proc/cpuinfo").read_text())
    return f"{model[1] if model else platform.machine()}, {os.cpu_count()} cores, Python {platform.python_version()}"


def module_of(name: str) -> ModuleType:
    is_of_runtime = (ROOT / "benchmarks" / "runtime" / f"{name}.py").exists()
    return importlib.import_module(f"benchmarks.runtime.{name}" if is_of_runtime else f"benchmarks.{name}")


def main() -> None:
    known = [name for page in PAGES for name in _SECTION.findall(page.read_text())]
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", help=f"of {', '.join(known)}; default: all that need no GPU")
    parser.add_argument("--write", action="store_true", help="replace their sections of the pages")
    arguments = parser.parse_args()
    silence_telemetry()  # Some peers import ONNX Runtime themselves.
    skipped = NEEDS_A_GPU | (set() if TRAINED_VARIABLE in os.environ else NEED_TRAINED_MODELS)
    for name in arguments.names or [name for name in known if name not in skipped]:
        report = module_of(name).report().strip()
        section = f"{report}\n\nCommand: `python -m benchmarks {name}`. Host: {machine()}."
        print(section, end="\n\n", flush=True)
        if arguments.write:
            write_section(name, section)


def write_section(name: str, section: str) -> None:
    new = f"<!-- benchmark {name} -->\n{section}\n<!-- end -->"
    for page in PAGES:
        page.write_text(_SECTION.sub(lambda old: new if old[1] == name else old[0], page.read_text()))


if __name__ == "__main__":
    main()
