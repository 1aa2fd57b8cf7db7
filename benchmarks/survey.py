"""Judges many timm and Ultralytics architectures, and names what splits those that are not one loadable."""

import logging
import subprocess
from pathlib import Path
from typing import NamedTuple

import dla_toolkit
from benchmarks.places import ROOT, ZOO, ZOO_VENV
from benchmarks.timing import table
from dla_toolkit.compiler.frontend import load_model
from dla_toolkit.compiler.ir.ops import PRODUCTS
from dla_toolkit.compiler.ir.query import activations
from dla_toolkit.compiler.options import ModelOptions
from dla_toolkit.compiler.report import CheckReport

MODELS = Path(__file__).with_name("survey.txt")
MAKE_ZOO = ROOT / "scripts" / "make_zoo.sh"


class Result(NamedTuple):
    name: str
    is_convolutional: bool
    fit: CheckReport

    @property
    def is_one_loadable(self) -> bool:
        return self.fit.loadables == 1 and self.fit.dla_mac_fraction >= 0.99


def is_purely_convolutional(path: Path) -> bool:
    """Every convolution and matrix product has constant weights: there is no attention, and no computed kernel."""
    graph = load_model(path, ModelOptions()).model.graph
    return all(len(activations(node)) < 2 for node in graph if node.op_type in (*PRODUCTS, "Einsum"))


def judge(spec: str) -> Result:
    _, name, _, exporter = spec.split(":")
    path = ZOO.parent / "survey" / f"{name}.{exporter}.onnx"
    if not path.exists():
        subprocess.run([MAKE_ZOO, ZOO_VENV, path.parent, spec], check=True, stdout=subprocess.DEVNULL)
    return Result(name, is_purely_convolutional(path), dla_toolkit.check(path, allow_host=True, jetpack="6.2"))


def _row(result: Result) -> tuple[object, ...]:
    fit = result.fit
    obstacles = [each for each in fit.obstacles if each.cuts] or fit.obstacles
    named = "; ".join(f"{each.pattern} ({len(each.nodes)})" for each in obstacles[:2])
    return result.name, "yes" if result.is_convolutional else "no", fit.loadables, f"{fit.dla_mac_fraction:.0%}", named


def report() -> str:
    logging.getLogger("dla_toolkit").setLevel(logging.ERROR)
    results = [judge(line) for line in MODELS.read_text().splitlines() if line and not line.startswith("#")]
    plain = [result for result in results if result.is_convolutional]
    share = sum(result.is_one_loadable for result in plain)
    whole = [result for result in results if result.is_one_loadable]

    def names(*, with_host: bool) -> str:
        return ", ".join(result.name for result in whole if result.fit.needs_host == with_host)

    header = ("Model", "Purely convolutional", "Loadables", "MACs on DLA", "Obstacle (places)")
    rest = sorted((result for result in results if result not in whole), key=lambda r: not r.is_convolutional)
    return (
        "## Survey of architectures\n\n"
        f"`check --allow-host` predicts this for {len(results)} untrained timm and Ultralytics exports, on JetPack 6.2 "
        f"in FP16. {len(plain)} are purely convolutional: every convolution and matrix product has constant weights. "
        f"**{share} of those ({share / len(plain):.1%}) are one loadable** with at least 99% of their MACs.\n\n"
        f"One loadable and no host part: {names(with_host=False)}.\n\n"
        f"One loadable, with the decoding or last layers on the host: {names(with_host=True)}.\n\n"
        + table(header, map(_row, rest))
    )
