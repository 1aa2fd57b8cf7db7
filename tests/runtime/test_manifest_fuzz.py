"""A manifest with any one value changed gives a DlaError or a result, never a crash or another exception."""

import contextlib
import json

import msgspec
import numpy as np
import pytest

from dla_toolkit import Context, DlaError, Loadable
from dla_toolkit._util.files import to_json
from dla_toolkit.loadable.manifest import Manifest
from tests.runtime.models import relay, relu, sample

SUBJECTS = {"sample": lambda: sample("int8"), "frames": lambda: relu((1, 3, 5, 7), image_input="rgb"), "split": relay}
STRAYS = {
    int: [0, 1, 2, 3, 33, -1, 2**31, 2**62, None],
    float: [0.0, 1e-30, 1e30, None],
    str: [
        "",
        "x",
        "y",
        "masked",
        "output",
        "bool",
        "uint8",
        "float64",
        "int8",
        "fp16",
        "dla_hwc4",
        "chw16",
        "grey",
        None,
    ],
}


def changes(node, path=()):
    """Each (path, new value)."""
    if isinstance(node, list):
        yield from ((path, other) for other in ([], node[1:], node[::-1], node + node[:1], [1, *node]))
    if isinstance(node, list | dict):
        for key, child in node.items() if isinstance(node, dict) else enumerate(node):
            if key not in ("build", "sha256", "file", "kind"):
                yield from changes(child, (*path, key))
    else:
        yield from ((path, other) for other in STRAYS.get(type(node), ["rgb", 1.0]))


def readable_manifests(loadable):
    text = to_json(loadable.manifest)
    for (*parents, key), value in changes(json.loads(text)):
        node = document = json.loads(text)
        for parent in parents:
            node = node[parent]
        node[key] = value
        with contextlib.suppress(msgspec.ValidationError):
            manifest = msgspec.json.decode(json.dumps(document), type=Manifest)
            if len(manifest.parts) == len(loadable.contents):
                yield manifest


def run(loadable):
    with Context(loadable, device="virtual", depth=1) as context:
        arrays = [np.ones([min(abs(size or 1), 64) for size in spec.shape], spec.dtype) for spec in context.inputs]
        context.submit(*arrays)
        context.submit_async(*arrays).result()
        context.submit(
            *arrays, out=[np.empty([min(abs(n or 1), 64) for n in s.shape], s.dtype) for s in context.outputs]
        )


@pytest.mark.slow
@pytest.mark.parametrize("subject", SUBJECTS)
def test_every_single_change_gives_a_result_or_our_error(subject):
    loadable = SUBJECTS[subject]()
    manifests = list(readable_manifests(loadable))
    assert len(manifests) > 30
    results = 0
    for manifest in manifests:
        with contextlib.suppress(DlaError):
            run(Loadable(loadable.contents, manifest))
            results += 1
    assert 0 < results < len(manifests), "some changes are harmless, and some must be refused"
