"""Loads and checks images. An image is carried as the bytes of its file, and decoded only when pixels are needed."""

import base64
import io
import re
import warnings
import zlib
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any
from urllib.parse import unquote

import numpy as np
from PIL import ExifTags, Image, ImageOps, UnidentifiedImageError

from trimtab.core.errors import first_line
from trimtab.core.text import excerpt
from trimtab.data.errors import RowError

IMAGE_SUFFIXES = (".png", ".jpg", ".jpeg", ".webp", ".gif", ".bmp", ".tif", ".tiff", ".avif", ".ppm", ".pgm", ".pbm")
_FORMATS = ("PNG", "JPEG", "WEBP", "GIF", "BMP", "TIFF", "AVIF", "PPM")
"""Pillow knows more formats, but it runs Ghostscript for some of them."""
_MAX_PIXELS = 100_000_000
_MAX_FILE_BYTES = 2**30
_PREVIEW_SIDE = 1280
_DATA_URL = re.compile(r"data:[^,]*;base64,", re.IGNORECASE)
_EXIF_TRANSPOSES = {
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
    """Loads the images of one row, and records what it loaded. Paths are relative to `folder`, or the current one."""

    def __init__(self, folder: Path | None = None, *, verify: bool = True) -> None:
        self._folder, self._verify = folder, verify
        self.images: list[bytes] = []
        self.files: list[Path] = []
        self.checksum = 0
        """A CRC of the content of `files`. They are read again with every fetch of the row, and may have changed."""

    def load(self, source: Any) -> bytes:
        """Load an image from a path, bytes, a data URL, a Pillow image, or the struct that hub datasets store."""
        if isinstance(source, Mapping):
            source = next((source[key] for key in ("bytes", "path", "url", "image") if source.get(key)), source)
        if isinstance(source, Path) or (isinstance(source, str) and not _DATA_URL.match(source.strip())):
            path = _find_file(str(source).strip(), self._folder or Path())
            label, content = f"the image {path}", _read_file(path)
            self.files.append(path)
            self.checksum = zlib.crc32(content, self.checksum)
        else:
            label, content = "an image", _read_inline(source)
        if self._verify and content not in self.images:
            _verify(content, label)
        self.images.append(content)
        return content


def read_image(source: Any) -> bytes:
    """Load and verify one image that belongs to no row."""
    return ImageLoader().load(source)


def upright_size(content: bytes) -> ImageSize:
    """Return the size that `decode_image` would give, from the header alone."""
    with _open(content) as image:
        return (image.height, image.width) if _exif_orientation(image, content) >= 5 else image.size


def decode_image(content: bytes) -> Image.Image:
    """Decode an image as a viewer shows it: upright, in 8-bit RGB, on white. An animation gives its first frame."""
    with _open(content) as image:
        transpose = _EXIF_TRANSPOSES.get(_exif_orientation(image, content))
        rgb = _to_rgb(image)
        return rgb if transpose is None else rgb.transpose(transpose)


def check_png_data(content: bytes) -> None:
    """Decode a PNG in full. Loading verifies only its checksums, which is much faster but can miss broken data."""
    with _open(content) as image:
        if image.format == "PNG":
            image.load()


def preview_png(content: bytes) -> bytes:
    """Return a smaller copy to show to the user. As a PNG, a full-size photograph would take tens of megabytes."""
    image = decode_image(content)
    image.thumbnail((_PREVIEW_SIDE, _PREVIEW_SIDE))
    return _to_png(image)


def _find_file(name: str, folder: Path) -> Path:
    if name.lower().startswith(("http://", "https://")):
        raise RowError(f"the image {excerpt(name, 80)} is on the web.", remedy="Download it, and give its path.")
    if name.startswith("file://"):
        name = unquote(re.sub(r"^file://(/(?=\w:))?", "", name))
    for spelling in (name, name.replace("\\", "/")):
        with suppress(OSError, RuntimeError):  # The name is too long, or starts with the ~ of an unknown user.
            if (path := folder / Path(spelling).expanduser()).is_file():
                return path
    where = "" if Path(name).is_absolute() else f" in {folder.resolve()}"
    remedy = "An image is a path, bytes or a data URL (data:image/png;base64,...)."
    raise RowError(f"there is no image file {excerpt(name, 120)}{where}.", remedy=remedy)


def _read_file(path: Path) -> bytes:
    try:
        if path.stat().st_size > _MAX_FILE_BYTES:
            raise RowError(f"the image {path} is larger than 1 GiB.", remedy="Scale it down.")
        return path.read_bytes()
    except OSError as error:
        raise RowError(f"the image {path} cannot be read: {error.strerror}.") from None


def _read_inline(source: Any) -> bytes:
    if isinstance(source, bytes | bytearray | memoryview):
        return bytes(source)
    if isinstance(source, str):
        try:
            return base64.urlsafe_b64decode(unquote(source.partition(",")[2]) + "==")
        except ValueError:
            raise RowError("an image's data URL is not valid base64.", remedy="Is it cut short?") from None
    if isinstance(source, Image.Image):
        with _explain_pillow_errors("an image"):
            _check_size(source, "an image")
            return _to_png(ImageOps.exif_transpose(source))
    form = type(source).__name__
    if isinstance(source, Mapping):
        form = f"an object with {', '.join(map(str, source)) or 'nothing'}"
    raise RowError(f"an image is given as {form}.", remedy="Give a path, bytes or a data URL.")


def _verify(content: bytes, label: str) -> None:
    """Read all of an image's file, with the least work that its format allows."""
    with _open(content, label) as image:
        if image.format == "PNG":
            image.verify()
        else:
            image.draft(None, (1, 1))
            _to_rgb(image)


@contextmanager
def _open(content: bytes, label: str = "an image") -> Iterator[Image.Image]:
    with _explain_pillow_errors(label), Image.open(io.BytesIO(content), formats=_FORMATS) as image:
        _check_size(image, label)
        yield image


@contextmanager
def _explain_pillow_errors(label: str) -> Iterator[None]:
    try:
        # Pillow warns of sizes that are within our limit, and of damaged metadata that it then does without.
        with warnings.catch_warnings(action="ignore"):
            yield
    except (RowError, MemoryError):
        raise
    except Image.DecompressionBombError:
        raise RowError(f"{label} has more than 100 megapixels, which is the limit.", remedy="Scale it down.") from None
    except UnidentifiedImageError:
        problem = f"{label} is broken, or is not {', '.join(_FORMATS[:-1])} or PPM."
        raise RowError(problem, remedy="Save it again.") from None
    except Exception as error:  # Each of Pillow's decoders fails in its own way.
        raise RowError(f"{label} is broken ({first_line(error)[:120]}).", remedy="Save it again.") from None


def _check_size(image: Image.Image, label: str) -> None:
    if image.width * image.height > _MAX_PIXELS:
        problem = f"{label} is {image.width:,} × {image.height:,} pixels, and 100 megapixels is the limit."
        raise RowError(problem, remedy="Scale it down.")


def _exif_orientation(image: Image.Image, content: bytes) -> int:
    # Pillow rotates a TIFF itself, and would decode a whole PNG to look for a chunk that few of them have.
    if image.format == "TIFF" or (image.format == "PNG" and b"eXIf" not in content):
        return 1
    try:
        orientation = image.getexif().get(ExifTags.Base.Orientation)
    except (SyntaxError, OSError, ValueError):
        return 1
    return orientation if isinstance(orientation, int) and orientation in _EXIF_TRANSPOSES else 1


def _to_rgb(image: Image.Image) -> Image.Image:
    if image.mode == "F" or image.mode.startswith("I"):  # `convert` would clip these at 255, which gives white.
        values = np.nan_to_num(np.asarray(image, dtype=np.float32))
        usual_whites = (1, 255, 65535) if image.mode == "F" else (65535,)
        white = next((value for value in usual_whites if values.max() <= value), values.max())
        image = Image.fromarray((values.clip(0) * (255 / white)).round().astype(np.uint8))
    if image.has_transparency_data:
        image = Image.alpha_composite(Image.new("RGBA", image.size, "white"), image.convert("RGBA"))
    rgb = image.convert("RGB")
    rgb.info = {}
    return rgb


def _to_png(image: Image.Image) -> bytes:
    file = io.BytesIO()
    _to_rgb(image).save(file, "PNG", compress_level=1)
    return file.getvalue()
