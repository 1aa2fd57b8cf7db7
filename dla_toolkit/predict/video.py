"""Reads a video's frames, and writes drawings of them as another video. Needs PyAV."""

from collections.abc import Iterator
from contextlib import contextmanager
from fractions import Fraction
from pathlib import Path
from typing import Any

from PIL import Image

from dla_toolkit._util import saving
from dla_toolkit.errors import InputError, MachineError

try:
    import av
except ModuleNotFoundError as error:
    raise MachineError("Reading videos needs PyAV. Run: pip install av") from error

_SIGNATURE = "Drawn by dla_toolkit"
_USUAL_RATE = 30
_TICKS_A_SECOND = 90_000


class VideoReader:
    """The first video stream of an open file. `count` is None if the file does not state it."""

    def __init__(self, container: Any, path: Path) -> None:
        if not container.streams.video:
            raise InputError(f"{path} has no video in it.")
        self._container, self._path, self.stream = container, path, container.streams.video[0]
        self.stream.codec_context.thread_type = "AUTO"
        self.count, self.rate = self.stream.frames or None, self.stream.guessed_rate or _USUAL_RATE

    def __iter__(self) -> Iterator[tuple[Image.Image, float]]:
        """Yields each frame upright, with its time in seconds from the first."""
        start = None
        with _reading(self._path):
            for number, frame in enumerate(self._container.decode(self.stream)):
                time = float(number / self.rate) if frame.time is None else frame.time
                start = time if start is None else start
                yield frame.to_image().rotate(frame.rotation, expand=True), time - start
        if start is None:
            raise InputError(f"The video {self._path} has no frames.")


class VideoWriter:
    """Adds pictures to an H.264 video, which has the size of the first."""

    def __init__(self, container: Any, rate: Any) -> None:
        self._container, self._last = container, -1
        self._stream = container.add_stream("h264", rate, {"preset": "veryfast"})

    def add(self, picture: Image.Image, time: float) -> None:
        stream, codec = self._stream, self._stream.codec_context
        if self._last < 0:  # Its colours come in squares of four pixels.
            codec.width, codec.height = (side + side % 2 for side in picture.size)
            codec.time_base = Fraction(1, _TICKS_A_SECOND)
        frame = av.VideoFrame.from_image(picture)
        frame.pts = self._last = max(round(time * _TICKS_A_SECOND), self._last + 1)
        frame.time_base = codec.time_base
        self._container.mux(stream.encode(frame))

    def finish(self) -> None:
        self._container.mux(self._stream.encode(None))


@contextmanager
def read_video(path: Path) -> Iterator[VideoReader]:
    with _reading(path):  # FFmpeg goes by content, and would follow a playlist to any address.
        container = av.open(f"file:{path}", options={"protocol_whitelist": "file"})
    with container:
        yield VideoReader(container, path)


@contextmanager
def write_video(path: Path, rate: Any) -> Iterator[VideoWriter]:
    """Opens an MP4 file, which replaces nothing but an earlier one of ours."""
    with saving.open_output(path, DRAWN_VIDEO) as file, av.open(file, "w", "mp4") as container:
        container.metadata["comment"] = _SIGNATURE
        writer = VideoWriter(container, rate)
        yield writer
        writer.finish()


@contextmanager
def _reading(path: Path) -> Iterator[None]:
    try:
        yield
    except av.FFmpegError as error:
        raise InputError(f"Cannot read the video {path}: {error.strerror}.") from error


def _is_drawn(path: Path) -> bool:
    with read_video(path) as video:
        return bool(video.stream.container.metadata.get("comment") == _SIGNATURE)


DRAWN_VIDEO = saving.Kind("drawn video", _is_drawn)
