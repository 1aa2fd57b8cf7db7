"""A frame on the GPU to a letterboxed INT8 dla_hwc4 input, in PyTorch. It is spared the padding."""

from collections.abc import Callable

import torch
from torch.nn.functional import interpolate


def torch_letterbox(format: str, antialias: bool, dtype: torch.dtype) -> Callable[[torch.Tensor, torch.Tensor], None]:
    """Fills `target`, the N, H, W, 3 part of the input that the picture covers. YUV's planes are resized first."""

    def letterbox(pixels: torch.Tensor, target: torch.Tensor) -> None:
        def resized(plane: torch.Tensor) -> torch.Tensor:
            values = plane.permute(0, 3, 1, 2).to(dtype)
            return interpolate(values, target.shape[1:3], mode="bilinear", antialias=antialias).permute(0, 2, 3, 1)

        if format == "nv12":
            rows = pixels.shape[1] // 3 * 2
            y = (resized(pixels[:, :rows, :, None]) - 16) * 1.164
            u, v = (resized(pixels[:, rows:].unflatten(2, (-1, 2))) - 128).split(1, -1)
            green = y.add(u, alpha=-0.392).add_(v, alpha=-0.813)
            levels = torch.cat([y.add(v, alpha=1.596), green, y.add(u, alpha=2.017)], -1).clamp_(0, 255)
        else:
            levels = resized(pixels[..., :3])
        target.copy_(levels.mul_(127 / 255).round_())

    return letterbox
