"""GPTQ: rounds a convolution's weights so that their errors cancel on real inputs, instead of each being least.

With X the layer's input patches and E its residual, a change D of the weights leaves |E - DX|^2 + r|D|^2. That is least
at D = EX'/H, with the Hessian H = XX' + r. Weights are rounded one input at a time, and H's Cholesky factor tells how
the rest make up for it. It follows Frantar et al., 2023, "GPTQ: Accurate Post-Training Quantization for Generative
Pre-trained Transformers". Ours adds E, and keeps zeros and each channel's largest weight as they are.
"""

import numpy as np

from dla_toolkit._util.arithmetic import ceil_div
from dla_toolkit.compiler.numerics.int8_model import MAX_CODE
from dla_toolkit.compiler.numerics.qdq_insert import Weights, weight_scales
from dla_toolkit.types import Array

_MOST_INPUTS_AT_ONCE = 1200  # Time grows with the square of this. What one piece leaves, the next takes up.
_BLOCK = 64
_DAMPING = 0.01  # Of the inputs' mean power.
_DAMPING_FOR_FEW_POSITIONS, _DAMPING_FOR_A_FIT = 0.1, 1.0


def gptq_weights(
    weights: Array, patches: Array, residual: Array, input_scale: float, positions: float = 0, *, is_fit: bool = False
) -> Weights:
    """A convolution's weights, rounded by GPTQ.

    `patches` is groups x inputs x positions, and `residual` groups x outputs x positions, less their means.

    Where the columns are weighted, `positions` is how many even ones they are worth, and their weights add up to.
    """
    (groups, inputs, _), positions = patches.shape, positions or patches.shape[2]
    scales = weight_scales(weights, 0)
    unit = scales.reshape(groups, -1, 1)
    matrix = weights.reshape(groups, -1, inputs)
    largest = np.abs(matrix).argmax(axis=-1)[:, None]
    powers = np.einsum("gip,gip->gi", patches, patches)
    damping = powers.mean(axis=1) * (
        _DAMPING + (_DAMPING_FOR_A_FIT if is_fit else _DAMPING_FOR_FEW_POSITIONS) * inputs / positions
    )
    damping = damping + positions * input_scale**2 / 12  # The inputs' own rounding noise.
    codes, residual = np.empty(matrix.shape, np.int8), residual / unit
    ends = np.linspace(0, inputs, ceil_div(inputs, _MOST_INPUTS_AT_ONCE) + 1).astype(int)
    for piece in map(slice, ends, ends[1:]):
        at = piece.start + np.argsort(powers[:, piece].sum(axis=0))  # Rounding goes from the last: the strongest.
        x = patches[:, at]
        hessian = (x @ x.transpose(0, 2, 1)).astype(np.float64) + damping[:, None, None] * np.eye(len(at))
        cholesky = np.linalg.cholesky(hessian).astype(np.float32)
        given = np.ascontiguousarray((matrix[..., at] / unit).transpose(0, 2, 1))
        limits = _allowed_codes(given, at[:, None] == largest)
        rhs = _solve_lower(cholesky, x @ residual.transpose(0, 2, 1)) if residual.any() else np.zeros_like(given)
        codes[..., at] = _round_in_turn(given, rhs, cholesky, *limits).transpose(0, 2, 1)
        if piece.stop < inputs:
            residual -= (codes[..., piece] - matrix[..., piece] / unit) @ patches[:, piece]
    return Weights(codes.reshape(weights.shape), scales)


def _allowed_codes(exact: Array, is_largest: Array) -> tuple[Array, Array]:
    """Each weight's lowest and highest code. A channel's largest stays, to fix the scale; zeros stay, for sparsity."""
    fixed, nearest = is_largest | (exact == 0), np.rint(exact).astype(np.int8)
    return np.where(fixed, nearest, np.int8(-MAX_CODE)), np.where(fixed, nearest, np.int8(MAX_CODE))


def _solve_lower(cholesky: Array, right: Array) -> Array:
    """Forward substitution in blocks, which NumPy lacks."""
    for start in range(0, cholesky.shape[1], _BLOCK):
        rows = slice(start, start + _BLOCK)
        right[:, rows] -= cholesky[:, rows, :start] @ right[:, :start]
        right[:, rows] = np.linalg.inv(cholesky[:, rows, rows]) @ right[:, rows]
    return right


def _round_in_turn(given: Array, rhs: Array, cholesky: Array, lowest: Array, highest: Array) -> Array:
    """Makes |cholesky' (codes - given) - rhs| small. The arrays are groups x inputs x outputs."""
    diagonal = np.einsum("gii->gi", cholesky)[..., None]
    feedback = np.ascontiguousarray(cholesky.transpose(0, 2, 1)) / diagonal
    best, codes, errors = given + rhs / diagonal, np.empty_like(given), np.zeros_like(given)
    for end in range(given.shape[1], 0, -_BLOCK):
        start = max(0, end - _BLOCK)
        aims = best[:, start:end] + feedback[:, start:end, end:] @ errors[:, end:]
        for at in range(end - 1, start - 1, -1):
            aim = aims[:, at - start] + (feedback[:, at, None, at + 1 : end] @ errors[:, at + 1 : end])[:, 0]
            codes[:, at] = np.minimum(np.maximum(np.rint(aim), lowest[:, at]), highest[:, at])
            errors[:, at] = given[:, at] - codes[:, at]
    return codes
