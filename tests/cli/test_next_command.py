"""Every command has help with an example, fits a screen, and ends with a command that works when pasted."""

import shlex

import click
import numpy as np
import onnx_ir as ir
import pytest

from dla_toolkit.cli import main
from tests.command import toolkit
from tests.tiny import Tiny

SCREEN = 40


@pytest.fixture(autouse=True)
def model(tmp_path, monkeypatch):
    """Many layers and outputs, a layer for the host, and names that a shell would split."""
    monkeypatch.chdir(tmp_path)
    net = Tiny()
    x = net.input(1, 8, 8, 8)
    outputs = [x := net.Relu(net.conv(x, 8, 3, pads=[1] * 4)) for _ in range(6)]
    for index, value in enumerate(outputs):
        value.producer().inputs[0].producer().name = f"it's, a layer {index}"
    ir.save(net.model(*outputs, net.Atan(x)), "my model.onnx")
    np.save("data.npy", np.random.default_rng(0).normal(size=(8, 8, 8, 8)).astype(np.float32))


def next_of(*arguments, status=0):
    result = toolkit(*arguments, status=status)
    assert len(result.output.splitlines()) <= SCREEN
    _, line = result.stderr.splitlines()[-1].split("Next: ")
    return shlex.split(line)[1:]


@pytest.mark.parametrize("first", ["check", "estimate"])
def test_the_next_build_has_the_same_options(first):
    options = ["--precision=int8", "--no-repair", "--layer-precision", r"it's\, a layer 0:fp16", "--allow-host"]
    build = next_of(first, "my model.onnx", *options, *(["--module=orin-nx-8gb"] if first == "estimate" else []))
    assert build[:2] == ["build-loadable", "my model.onnx"]
    assert {"--precision", "int8", "--no-repair", "--layer-precision", r"it's\, a layer 0:fp16"} < set(build)
    verify = next_of(*(word.replace("YOUR_PICTURES", "data.npy") for word in build))
    assert verify == ["verify", "my model.dla"]
    assert next_of(*verify)[1] == "my model.dla"


def test_a_prepared_folder_leads_to_a_loadable():
    build = next_of("prepare", "my model.onnx", "--allow-host", "-o", "ready")
    assert next_of(*build) == next_of("inspect", "my model.dla")
    estimate = next_of("bench", "my model.dla", "--duration=0", "--warm-up=0")
    assert next_of(*estimate) == ["bench", "my model.dla"]


def test_json_has_no_closing_line():
    assert "Next" not in toolkit("check", "my model.onnx", "--allow-host", "--json").output


def test_verify_leads_with_its_answer_and_keeps_detail_for_verbose():
    toolkit("build-loadable", "my model.onnx", "--allow-host", "-o", "m.dla")
    short, long = (toolkit("verify", "m.dla", *more).stdout for more in ([], ["--verbose"]))
    assert short.startswith("PASS")
    assert "3 more tensors, of which none failed" in short
    assert ("worst slice" in short, "worst slice" in long, long.count("  pass  ")) == (False, True, 7)


def test_verify_shows_inner_tensors_only_if_they_fail_or_it_is_asked():
    net = Tiny()
    inner = net.conv(net.input(1, 8, 8, 8), 8, 3)
    toolkit("build-loadable", net.save("inner.onnx", net.Atan(inner)), "--allow-host", "-o", "m.dla")
    assert [inner.name in toolkit("verify", "m.dla", *more).stdout for more in ([], ["-v"])] == [False, True]


def test_the_pins_that_layers_gives_can_be_pasted():
    build = ["build-loadable", "my model.onnx", "--allow-host", "--precision=int8", "--calibration-data=data.npy"]
    toolkit(*build, "--no-repair", "-o", "m.dla")
    printed = toolkit("verify", "m.dla", "--model", "my model.onnx", "--layers").stdout
    pins = shlex.split(printed.split("build with ")[1].splitlines()[0])
    assert "stay in FP16" in toolkit(*build, "--no-repair", *pins, "-o", "m.dla").stderr


@pytest.mark.parametrize("name", main.list_commands(None))
def test_the_help_explains_each_option_and_has_an_example_that_parses(name):
    command = main.get_command(None, name)
    assert [
        each.name for each in command.params if isinstance(each, click.Option) and not (each.help or each.hidden)
    ] == []
    program, given, *arguments = shlex.split(toolkit(name, "--help").stdout.split("Example:")[1])
    assert (program, given) == ("dla-toolkit", name)
    command.make_context(name, arguments)
