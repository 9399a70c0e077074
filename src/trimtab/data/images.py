"""Pictures as rows and tools give them. One is carried as its file's bytes, and decoded only when pixels are needed."""

import base64
import io
import re
import warnings
import zlib
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any
from urllib.parse import unquote

import numpy as np
from PIL import ExifTags, Image, ImageOps, UnidentifiedImageError

from trimtab.core.errors import first_line
from trimtab.core.text import excerpt
from trimtab.data.errors import RowError

MAX_PIXELS = 100_000_000
SUFFIXES = (".png", ".jpg", ".jpeg", ".webp", ".gif", ".bmp", ".tif", ".tiff", ".avif", ".ppm", ".pgm", ".pbm")
_MAX_FILE_BYTES = 2**30
_PREVIEW_SIDE = 1280
# Pillow knows more, and runs Ghostscript for some.
_FORMATS = ("PNG", "JPEG", "WEBP", "GIF", "BMP", "TIFF", "AVIF", "PPM")
_DATA_URL = re.compile(r"data:[^,]*;base64,", re.IGNORECASE)
_TURNS = {
    2: Image.Transpose.FLIP_LEFT_RIGHT,
    3: Image.Transpose.ROTATE_180,
    4: Image.Transpose.FLIP_TOP_BOTTOM,
    5: Image.Transpose.TRANSPOSE,
    6: Image.Transpose.ROTATE_270,
    7: Image.Transpose.TRANSVERSE,
    8: Image.Transpose.ROTATE_90,
}

ImageSize = tuple[int, int]
"""Width and height."""


class ImageLoader:
    """Reads the pictures of one row, and remembers them."""

    def __init__(self, folder: Path | None = None, *, check: bool = True) -> None:
        """Paths are relative to `folder`, or else to the current one."""
        self._folder, self._check = folder or Path(), check
        self.contents: list[bytes] = []
        self.files: list[Path] = []
        self.checksum = 0
        """Of the content of `files`, which unlike the row itself are read anew each time."""

    def read(self, source: Any) -> bytes:
        """From a path, bytes, a data URL, a Pillow image, or the struct that hub datasets store."""
        if isinstance(source, Mapping):
            source = next((source[key] for key in ("bytes", "path", "url", "image") if source.get(key)), source)
        if isinstance(source, Path) or (isinstance(source, str) and not _DATA_URL.match(source.strip())):
            path = self._path(str(source).strip())
            name, content = f"the image {path}", _file_content(path)
            self.files.append(path)
            self.checksum = zlib.crc32(content, self.checksum)
        else:
            name, content = "an image", _content(source)
        if self._check and content not in self.contents:
            _check(content, name)
        self.contents.append(content)
        return content

    def _path(self, text: str) -> Path:
        if text.lower().startswith(("http://", "https://")):
            raise RowError(f"the image {excerpt(text, 80)} is on the web. Download it, and give its path.")
        text = unquote(re.sub(r"^file://(/(?=\w:))?", "", text)) if text.startswith("file://") else text
        for spelling in (text, text.replace("\\", "/")):
            try:
                if (path := self._folder / Path(spelling).expanduser()).is_file():
                    return path
            except (OSError, RuntimeError):
                continue  # Too long for a name, or after a ~ that is nobody's.
        where = "" if Path(text).is_absolute() else f" in {self._folder.resolve()}"
        raise RowError(
            f"there is no image file {excerpt(text, 120)}{where}. An image is a path, bytes or a data URL "
            "(data:image/png;base64,...)."
        )


def read_image(source: Any) -> bytes:
    """The checked content of one picture."""
    return ImageLoader().read(source)


def upright_size(content: bytes) -> ImageSize:
    """That of `decoded`, from the header alone."""
    with _opened(content, "an image") as image:
        return (image.height, image.width) if _orientation(image, content) >= 5 else image.size


def decode_image(content: bytes) -> Image.Image:
    """As a viewer shows it: upright, in 8-bit RGB, on white. Of an animation, the first frame."""
    with _opened(content, "an image") as image:
        turn = _TURNS.get(_orientation(image, content))
        flat = _as_rgb(image)
        return flat if turn is None else flat.transpose(turn)


def check_png_data(content: bytes) -> None:
    """Reading a row checks only a PNG's checksums, which is much faster. They can be right while its data is not."""
    with _opened(content, "an image") as image:
        if image.format == "PNG":
            image.load()


def preview_png(content: bytes) -> bytes:
    """A PNG to look at. A photograph at its full size would take tens of megabytes."""
    image = decode_image(content)
    image.thumbnail((_PREVIEW_SIDE, _PREVIEW_SIDE))
    return _as_png(image)


def _as_png(image: Image.Image) -> bytes:
    file = io.BytesIO()
    _as_rgb(image).save(file, "PNG", compress_level=1)
    return file.getvalue()


def _file_content(path: Path) -> bytes:
    try:
        if path.stat().st_size > _MAX_FILE_BYTES:
            raise RowError(f"the image {path} is larger than 1 GiB. Scale it down.")
        return path.read_bytes()
    except OSError as error:
        raise RowError(f"the image {path} cannot be read: {error.strerror}.") from None


def _content(source: Any) -> bytes:
    if isinstance(source, bytes | bytearray | memoryview):
        return bytes(source)
    if isinstance(source, str):
        text = unquote(source.partition(",")[2]).translate({ord("-"): "+", ord("_"): "/"})
        try:
            return base64.b64decode(text + "==")
        except ValueError:
            raise RowError("an image's data URL is not valid base64. Is it cut short?") from None
    if isinstance(source, Image.Image):
        with _explained("an image"):
            _refuse_oversized(source, "an image")
            return _as_png(ImageOps.exif_transpose(source))
    kind = f"an object with {', '.join(map(str, source)) or 'nothing'}" if isinstance(source, Mapping) else None
    raise RowError(f"an image is given as {kind or type(source).__name__}. Give a path, bytes or a data URL.")


def _check(content: bytes, name: str) -> None:
    """Reads all of the file, with the least work that its format allows."""
    with _opened(content, name) as image:
        if image.format == "PNG":
            image.verify()
        else:
            image.draft(None, (1, 1))
            _as_rgb(image)


@contextmanager
def _opened(content: bytes, name: str) -> Iterator[Image.Image]:
    with _explained(name), Image.open(io.BytesIO(content), formats=_FORMATS) as image:
        _refuse_oversized(image, name)
        yield image


@contextmanager
def _explained(name: str) -> Iterator[None]:
    try:
        # Pillow warns of sizes below our limit, and of damaged metadata that it then does without.
        with warnings.catch_warnings(action="ignore"):
            yield
    except (RowError, MemoryError):
        raise
    except Image.DecompressionBombError:
        raise RowError(f"{name} has more than 100 megapixels, which is the limit. Scale it down.") from None
    except UnidentifiedImageError:
        raise RowError(f"{name} is broken, or is not {', '.join(_FORMATS[:-1])} or PPM. Save it again.") from None
    except Exception as error:  # Each of Pillow's decoders fails in its own way.
        raise RowError(f"{name} is broken ({first_line(error)[:120]}). Save it again.") from None


def _refuse_oversized(image: Image.Image, name: str) -> None:
    if image.width * image.height > MAX_PIXELS:
        raise RowError(
            f"{name} is {image.width:,} × {image.height:,} pixels, and 100 megapixels is the limit. Scale it down."
        )


def _orientation(image: Image.Image, content: bytes) -> int:
    """EXIF's. Pillow turns a TIFF itself, and decodes a whole PNG to look for a chunk that few have."""
    if image.format == "TIFF" or (image.format == "PNG" and b"eXIf" not in content):
        return 1
    try:
        orientation = image.getexif().get(ExifTags.Base.Orientation)
    except (SyntaxError, OSError, ValueError):
        return 1
    return orientation if isinstance(orientation, int) and orientation in _TURNS else 1


def _as_rgb(image: Image.Image) -> Image.Image:
    if image.mode == "F" or image.mode.startswith("I"):  # `convert` would clip these at 255, and give white.
        values = np.nan_to_num(np.asarray(image, dtype=np.float32))
        tops = (1, 255, 65535) if image.mode == "F" else (65535,)
        white = next((top for top in tops if values.max() <= top), values.max())
        image = Image.fromarray((values.clip(0) * (255 / white)).round().astype(np.uint8))
    if image.has_transparency_data:
        image = Image.alpha_composite(Image.new("RGBA", image.size, "white"), image.convert("RGBA"))
    flat = image.convert("RGB")
    flat.info = {}
    return flat
