"""Inputs with their golden outputs, stored at build time so that a board can verify a loadable without the model."""

import math
from dataclasses import dataclass, field

import numpy as np

from dla_toolkit.data import arrays
from dla_toolkit.data.synthetic import Pattern
from dla_toolkit.errors import InputError
from dla_toolkit.loadable.manifest import Interface
from dla_toolkit.types import Array, Feeds, Shape

_CHANNELS_WEIGHT = 32  # Faults follow channels more than places, so channels are subsampled last.


@dataclass
class Example:
    """One input, with the float model's results and the simulation's. Large results are stored subsampled."""

    inputs: Feeds
    expected: dict[str, Array]
    simulated: dict[str, Array] = field(default_factory=dict)
    pattern: Pattern | None = None
    """What makes the inputs, unless they are a sample of the user's."""
    expected_at_build: dict[str, Array] = field(default_factory=dict)
    """What was stored, where a model given later has replaced `expected`."""
    profiles: dict[str, Array] = field(default_factory=dict)
    """The `measure.profile` of each simulated result that was subsampled. It shows a fault between the kept values."""


@dataclass
class Examples:
    """A build's examples, and how near the simulation came to the float model on them, before any subsampling."""

    items: list[Example]
    simulated_db: dict[str, float]
    """By tensor, but for those that follow a selection."""
    simulated_slice_db: dict[str, float]

    def to_bytes(self) -> bytes:
        stored = {f"simulated_db/{name}": np.array(db) for name, db in self.simulated_db.items()}
        stored |= {f"simulated_slice_db/{name}": np.array(db) for name, db in self.simulated_slice_db.items()}
        for index, example in enumerate(self.items):
            kinds: dict[str, Feeds] = {"expected": example.expected, "simulated": example.simulated}
            kinds["profiles"] = example.profiles
            if pattern := example.pattern:
                kinds["pattern"] = {"seed": np.array(pattern.seed), "contrast": np.array(pattern.contrast)}
                kinds["bounds"] = pattern.bounds
            else:
                kinds["inputs"] = example.inputs
            stored |= {f"{kind}/{index}/{name}": array for kind in kinds for name, array in kinds[kind].items()}
        return arrays.archive_bytes(stored)

    @classmethod
    def from_bytes(cls, content: bytes, interface: Interface) -> "Examples":
        archive = arrays.open_archive(content)
        if sum(stored.nbytes for stored in archive.values()) > len(content):
            raise InputError("The stored examples are compressed or damaged, unlike any that we write. Build again.")

        def under(prefix: str) -> dict[str, Array]:
            return {
                key.removeprefix(prefix): stored.read() for key, stored in archive.items() if key.startswith(prefix)
            }

        def example(index: str) -> Example:
            made_by, pattern = under(f"pattern/{index}/"), None
            if made_by:
                pattern = Pattern(int(made_by["seed"]), float(made_by["contrast"]), under(f"bounds/{index}/"))
            inputs = pattern.feeds(interface) if pattern else under(f"inputs/{index}/")
            expected, simulated, profiles = (
                under(f"{kind}/{index}/") for kind in ("expected", "simulated", "profiles")
            )
            return Example(inputs, expected, simulated, pattern, profiles=profiles)

        indices = dict.fromkeys(key.split("/")[1] for key in archive if key.startswith("expected/"))
        try:
            whole, by_slice = (
                {name: float(db) for name, db in under(kind).items()}
                for kind in ("simulated_db/", "simulated_slice_db/")
            )
            return cls(list(map(example, indices)), whole, by_slice)
        except (KeyError, TypeError, ValueError) as error:
            raise InputError(f"The stored examples are damaged ({error}). Build again.") from error


def saturated(values: Array, step: float) -> Array:
    """The values within the range of an INT8 tensor that has this step. With a step of 0 they stay as they are.

    An output that only the host reads may saturate by design, where a Sigmoid is flat. So does its reference: the
    clipping would otherwise hide every other error. What the clipping costs shows in the model's own outputs.
    """
    return np.clip(values, -128 * step, 127 * step) if step else values


def subsampled(array: Array, most: int) -> Array:
    """At most `most` values of the array, on an even grid that includes both ends of each axis."""
    sides = list(array.shape)
    weights = [_CHANNELS_WEIGHT if (axis, array.ndim) == (1, 4) else 1 for axis in range(array.ndim)]
    while math.prod(sides) > most and max(sides) > 2:
        axis = max(range(array.ndim), key=lambda axis: (sides[axis] > 2) * sides[axis] / weights[axis])
        sides[axis] = max(2, sides[axis] * 3 // 4)
    return on_grid(array, tuple(sides))


def on_grid(array: Array, shape: Shape) -> Array:
    """The values that `subsampled` keeps where its result has this shape. An array that cannot have it stays whole."""
    if array.ndim != len(shape) or array.shape == shape or np.less(array.shape, shape).any():
        return array
    pairs = zip(array.shape, shape, strict=True)
    return np.asarray(array[np.ix_(*(np.arange(kept) * (size - 1) // max(kept - 1, 1) for size, kept in pairs))])
