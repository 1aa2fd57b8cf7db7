"""The files of drawn results. Each is marked, so that a later run can tell it from a photograph."""

from collections import deque
from collections.abc import Callable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import contextmanager
from pathlib import Path

from PIL import ExifTags, Image

from dla_toolkit._util import saving
from dla_toolkit.data.picture_files import leading_exif
from dla_toolkit.errors import InputError

_SOFTWARE = "dla_toolkit predict"
_FORMATS = {".jpg": "JPEG", ".jpeg": "JPEG", ".png": "PNG"}
_WRITERS = 8  # They mostly wait for the disk, which commits their files together.

DRAWING = saving.Kind("drawing", lambda path: leading_exif(path).get(ExifTags.Base.Software) == _SOFTWARE)


def drawing_paths(named: Path, pages: int) -> list[Path]:
    """The files for the drawings of a picture's pages. A JPEG or PNG of one page keeps its name."""
    if pages == 1:
        return [named if named.suffix.lower() in _FORMATS else Path(f"{named}.png")]
    return [Path(f"{named}.{page:0{len(str(pages - 1))}}.png") for page in range(pages)]


def save_drawing(picture: Image.Image, path: Path) -> None:
    if path.suffix.lower() not in _FORMATS:
        raise InputError(f"Cannot write {path}: a drawing's name ends in {' or '.join(_FORMATS)}.")
    exif = Image.Exif()
    exif[ExifTags.Base.Software] = _SOFTWARE
    with saving.open_output(path, DRAWING) as file:
        picture.save(file, _FORMATS[path.suffix.lower()], exif=exif, quality=90, compress_level=1)


@contextmanager
def saving_drawings(saved: list[Path]) -> Iterator[Callable[[Path, Image.Image], None]]:
    """Gives a function that saves a drawing in the background, and adds its path to `saved`."""
    pending: deque[Future[None]] = deque()

    def save(path: Path, picture: Image.Image) -> None:
        if len(pending) == _WRITERS:
            pending.popleft().result()
        pending.append(writers.submit(save_drawing, picture, path))
        saved.append(path)

    with ThreadPoolExecutor(_WRITERS) as writers:
        yield save
    for future in pending:
        future.result()
