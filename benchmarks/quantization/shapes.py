"""Pictures of discs, squares and triangles on noisy backgrounds, with their boxes and masks.

It imports NumPy alone, since training runs in the zoo's environment, which lacks our dependencies.
"""

from typing import NamedTuple

import numpy as np

SIZE = 64
CLASSES = 3
STRIDE = 8


class Scene(NamedTuple):
    """`image` is 1x3x64x64, `boxes` has rows of (class, left, top, right, bottom), and 0 in `mask` is background."""

    image: np.ndarray
    boxes: np.ndarray
    mask: np.ndarray


def scenes(count, seed):
    random = np.random.default_rng(seed)
    return [_scene(random) for _ in range(count)]


def _scene(random):
    y, x = np.indices((SIZE, SIZE)) + 0.5
    base, across, down = random.uniform(-0.4, 0.4, (3, 3, 1, 1))
    image = base + across * (x / SIZE - 0.5) + down * (y / SIZE - 0.5)
    mask, boxes = np.zeros((SIZE, SIZE), np.int64), []
    for _ in range(random.integers(1, 5)):
        kind, radius = random.integers(CLASSES), random.uniform(5, 13)
        centre = random.uniform(radius, SIZE - radius, 2)
        u, v = (x - centre[0]) / radius, (y - centre[1]) / radius
        square = np.maximum(abs(u), abs(v)) < 1
        if not mask[square].any():
            inside = (u * u + v * v < 1, square, square & (2 * abs(u) < v + 1))[kind]
            image[:, inside] += random.choice([-1, 1], (3, 1)) * random.uniform(0.2, 1, (3, 1))
            mask[inside] = kind + 1
            boxes.append([kind, *(centre - radius), *(centre + radius)])
    image += random.normal(0, random.uniform(0.03, 0.2), image.shape)
    return Scene(image[None].astype(np.float32), np.array(boxes), mask)
