"""Usage: emulated_demo.py FOLDER. Runs the commands of `make demo`, then a split model, in one process.

Starting Python is most of what a command costs under qemu.
"""

import runpy
import shlex
import sys
from pathlib import Path

import onnx

from dla_toolkit.cli import main

CHECKOUT = Path(__file__).resolve().parents[1]
folder = Path(sys.argv[1])


def run(line: str) -> None:
    print(line, flush=True)
    program, *arguments = shlex.split(line.replace("$(DEMO)", shlex.quote(str(folder))))
    try:
        if program == "$(TOOLKIT)":
            main(arguments)
        elif program == "$(BIN)/python":
            sys.argv = arguments
            runpy.run_path(str(CHECKOUT / arguments[0]), run_name="__main__")
        else:
            assert program == "scripts/make_venv.sh"
    except SystemExit as ending:
        if ending.code:
            raise


recipe = (CHECKOUT / "Makefile").read_text().partition("\ndemo:\n")[2].partition("\n\n")[0]
for line in recipe.replace("\\\n", "").splitlines():
    run(line)

model = onnx.load(folder / "model.onnx")
model.graph.node.append(onnx.helper.make_node("Atan", [model.graph.output[0].name], ["on_host"]))
model.graph.output[0].name = "on_host"
onnx.save(model, folder / "split.onnx")
run("$(TOOLKIT) build-loadable $(DEMO)/split.onnx --allow-host -o $(DEMO)/split")
assert list((folder / "split").glob("*.onnx")), "it has no host part"
run("$(TOOLKIT) verify $(DEMO)/split --model $(DEMO)/split.onnx")
