"""From a picture to the tokens that stand for it, and to what the vision tower takes.

The stock processors of Qwen-VL and SmolVLM need torchvision, for video. So only the image processor is stock, and each
family's text is written here. That text follows from a picture's size, so lengths are found without its pixels.
"""

import hashlib
import json
import logging
import math
import shutil
from abc import ABC, abstractmethod
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any
from weakref import WeakValueDictionary

import numpy as np
from numpy.typing import NDArray

from trimtab.core.errors import InputError, first_line
from trimtab.core.records import Ids, Image
from trimtab.data.errors import RowError
from trimtab.data.images import ImageSize, check_png_data, decode_image, upright_size
from trimtab.models.families import FAMILIES, ImageLayout, family_of
from trimtab.models.files import ModelFiles, read_json
from trimtab.models.spec import ModelSpec
from trimtab.models.vision_encoder import image_layout

log = logging.getLogger(__name__)


class _Inputs(Mapping[str, NDArray[Any]]):
    """Pixels are made each time that they are read. Held, they would take 51 MiB for any picture of SmolVLM's."""

    def __init__(self, image: bytes, processor: Any, others: dict[str, NDArray[Any]]) -> None:
        self._image_bytes, self._processor, self._others = image, processor, others

    def __getitem__(self, name: str) -> NDArray[Any]:
        if name != "pixel_values":
            return self._others[name]
        return self._processor([decode_image(self._image_bytes)], return_tensors="np")[name]

    def __iter__(self) -> Iterator[str]:
        return iter(("pixel_values", *self._others))

    def __len__(self) -> int:
        return 1 + len(self._others)


class VisionProcessor(ABC):
    mark: str
    """What a chat template writes for a picture."""
    largest_size: ImageSize
    """No picture costs more than one of this size."""

    def __init__(self, folder: Path, config: Any, tokenizer: Any, processor: Any) -> None:
        self._folder, self._config, self._tokenizer, self._processor = folder, config, tokenizer, processor
        self.token_id: int = config.image_token_id
        self.token = self.mark = self._spelling(self.token_id)
        self._in_use = WeakValueDictionary[str, _Inputs]()

    @abstractmethod
    def text(self, size: ImageSize) -> str:
        """What takes the place of `mark`."""

    @abstractmethod
    def limit(self, max_pixels: int | None) -> int:
        """Set the processor to stay within so many pixels. Gives the fewest that it can."""

    def count_tokens(self, size: ImageSize) -> int:
        """Of the tokens that the tower supplies."""
        return self.text(size).count(self.token)

    def expanded(self, rendered: str, images: Sequence[bytes]) -> str:
        first, *rest = rendered.split(self.mark)
        if len(rest) != len(images):
            raise RowError(
                f"the chat template writes {self.mark} for {len(rest)} of {len(images)} images. Move the images to "
                "a user's message, or set a chat.template that shows them."
            )
        return first + "".join(self.text(upright_size(p)) + after for p, after in zip(images, rest, strict=True))

    def images(self, ids: Ids, images: Sequence[bytes]) -> tuple[Image, ...]:
        """Those of the pictures, from the first on, that `ids` has tokens for."""
        places, found = np.flatnonzero(ids == self.token_id), []
        for image in images:
            count = self.count_tokens(size := upright_size(image))
            if len(places) < count:
                break
            digest = hashlib.sha256(image).hexdigest()
            if (inputs := self._in_use.get(digest)) is None:
                check_png_data(image)
                inputs = self._in_use[digest] = _Inputs(image, self._processor, self._beside_pixels(size))
            found.append(Image(digest, places[:count], inputs))
            places = places[count:]
        return tuple(found)

    def is_compatible_with(self, other: "VisionProcessor | None") -> bool:
        """Whether another model can read the images that are made for this one."""
        return other is not None and self._geometry() == other._geometry()

    def save(self, folder: Path) -> None:
        """The files that `AutoProcessor` reads beside the tokenizer's, with the limit on pixels written in."""
        self._processor.save_pretrained(folder)
        if (source := self._folder / "processor_config.json").is_file():
            settings = read_json(source)
            settings.pop("chat_template", None)  # It would override the one saved with the tokenizer.
            if "image_processor" in settings:
                settings["image_processor"] = read_json(folder / "preprocessor_config.json")
            (folder / source.name).write_text(json.dumps(settings, indent=2) + "\n", encoding="utf-8")
        if (source := self._folder / "video_preprocessor_config.json").is_file():
            shutil.copyfile(source, folder / source.name)

    def _geometry(self) -> list[Any]:
        vision_encoder = ("image_size", "patch_size", "temporal_patch_size", "spatial_merge_size")
        return [
            *(getattr(self._config.vision_config, name, None) for name in vision_encoder),
            *(getattr(self._config, name, None) for name in ("image_token_id", "scale_factor", "mm_tokens_per_image")),
            np.round([self._processor.image_mean, self._processor.image_std], 4).tolist(),
        ]

    def _beside_pixels(self, size: ImageSize) -> dict[str, NDArray[Any]]:
        """The tower's other inputs."""
        return {}

    def _spelling(self, token_id: int) -> str:
        if (token := self._tokenizer.convert_ids_to_tokens(token_id)) is None:
            raise InputError(f"model: its tokenizer lacks the image token, {token_id}. Use the model's own tokenizer.")
        return str(token)


class _Tiles(VisionProcessor):
    """SmolVLM and Idefics3 scale every picture, however small, to a grid of tiles, and add the whole as one more."""

    _EDGE = "<fake_token_around_image>"
    _MOST_ACROSS = 4

    def text(self, size: ImageSize) -> str:
        vision_encoder = self._config.vision_config
        tile = self.token * (
            (vision_encoder.image_size // vision_encoder.patch_size) ** 2 // self._config.scale_factor**2
        )
        columns, rows = self._grid(size)
        whole = f"{self._EDGE}<global-img>{tile}{self._EDGE}"
        lines = (
            "".join(f"{self._EDGE}<row_{row}_col_{column}>{tile}" for column in range(1, columns + 1))
            for row in range(1, rows + 1)
        )
        return whole if columns == rows == 1 else "\n".join([*lines, "", whole])

    def limit(self, max_pixels: int | None) -> int:
        processor, tile = self._processor, self._processor.max_image_size["longest_edge"]
        if max_pixels is not None:
            across = min(math.isqrt(max(0, max_pixels // tile**2 - 1)), self._MOST_ACROSS)
            processor.do_image_splitting = across > 1
            if across > 1:
                processor.do_resize, processor.size.longest_edge = True, across * tile
        self.largest_size = (processor.size.longest_edge,) * 2
        return int(tile**2)

    def _grid(self, size: ImageSize) -> ImageSize:
        from transformers.models.idefics3.image_processing_pil_idefics3 import get_resize_output_image_size

        processor, (width, height) = self._processor, size
        if not processor.do_image_splitting:
            return 1, 1
        if processor.do_resize:
            height, width = get_resize_output_image_size(np.empty((0, height, width)), processor.size.longest_edge)
        # The longer side grows to whole tiles and takes the other with it, rounded as the processor rounds it.
        tile, ratio = processor.max_image_size["longest_edge"], width / height
        long = math.ceil(max(width, height) / tile)
        short = math.ceil(int(long * tile / ratio if width >= height else long * tile * ratio) / tile)
        if not short:
            raise RowError(f"an image of {size[0]:,} × {size[1]:,} pixels is too thin for this model. Pad it.")
        return (long, short) if width >= height else (short, long)


class _Patches(VisionProcessor):
    """Qwen-VL keeps a picture's shape, and has a token for each square of 28 or 32 pixels."""

    def text(self, size: ImageSize) -> str:
        return self.token * int(self._beside_pixels(size)["image_grid_thw"].prod() // self._processor.merge_size**2)

    def limit(self, max_pixels: int | None) -> int:
        bounds, side = self._processor.size, self._processor.patch_size * self._processor.merge_size
        self._processor.do_resize = True  # Without it, only sides that are whole numbers of tokens would do.
        if max_pixels is not None:
            bounds.longest_edge = max(max_pixels, side**2)
            # Small pictures are scaled up to the lower bound and rounded up, which must not pass the upper one.
            bounds.shortest_edge = min(bounds.shortest_edge, bounds.longest_edge // 4)
        most = bounds.longest_edge // side**2
        shapes = ((most // rows, rows) for rows in range(math.isqrt(most), 0, -1) if most // rows <= 200 * rows)
        columns, rows = max(shapes, key=math.prod)
        self.largest_size = columns * side, rows * side
        return int(side**2)

    def _beside_pixels(self, size: ImageSize) -> dict[str, NDArray[Any]]:
        from transformers.models.qwen2_vl.image_processing_pil_qwen2_vl import smart_resize

        bounds, patch = self._processor.size, self._processor.patch_size
        try:
            height, width = smart_resize(
                size[1], size[0], patch * self._processor.merge_size, bounds.shortest_edge, bounds.longest_edge
            )
        except ValueError:
            raise RowError(
                f"an image is {size[0]:,} × {size[1]:,} pixels, and this model takes none that is more than 200 times "
                "as long as it is wide. Crop or pad it."
            ) from None
        return {"image_grid_thw": np.array([[1, height // patch, width // patch]], dtype=np.int64)}


class _Square(VisionProcessor):
    """Gemma 3 scales every picture to one square."""

    def __init__(self, *arguments: Any) -> None:
        super().__init__(*arguments)
        self.mark = self._spelling(self._config.boi_token_id)
        self._processor.do_pan_and_scan = False

    def text(self, size: ImageSize) -> str:
        tokens, end = self.token * self._config.mm_tokens_per_image, self._spelling(self._config.eoi_token_id)
        return f"\n\n{self.mark}{tokens}{end}\n\n"

    def limit(self, max_pixels: int | None) -> int:
        self.largest_size = self._processor.size.width, self._processor.size.height
        return math.prod(self.largest_size)


_KINDS: dict[ImageLayout, type[VisionProcessor]] = {
    ImageLayout.TILES: _Tiles,
    ImageLayout.PATCHES: _Patches,
    ImageLayout.SQUARE: _Square,
}


def open_vision(files: ModelFiles, spec: ModelSpec, tokenizer: Any, max_pixels: int | None) -> VisionProcessor | None:
    """None for a model of another family, or one that was saved without its processor."""
    from transformers import AutoImageProcessor

    if not spec.takes_images or (folder := files.processor_folder) is None:
        return None
    try:
        processor = AutoImageProcessor.from_pretrained(folder, backend="pil", trust_remote_code=False)
    except Exception as error:
        raise InputError(f"model: the image processor in {folder} cannot be loaded: {first_line(error)}") from None
    vision = _KINDS[image_layout(spec.config)](folder, spec.config, tokenizer, processor)
    fewest = vision.limit(max_pixels)
    if max_pixels is not None and max_pixels < fewest:
        log.warning("chat.max_pixels: this model sees an image in no fewer than %s pixels, and will.", f"{fewest:,}")
    return vision


def no_vision_reason(files: ModelFiles, config: Any) -> str:
    """What to tell a user who has images for a model that `open_vision` finds nothing for."""
    if family_of(config.model_type).images and files.processor_folder is None:
        return f"{files.name} has no preprocessor_config.json. Add it with its processor's save_pretrained."
    fact = "gets none in trimtab" if hasattr(config, "vision_config") else "takes none"
    *titles, last = dict.fromkeys(family.images.title for family in FAMILIES.values() if family.images)
    return f"{files.name} ({config.model_type}) {fact}. Choose {', '.join(titles)} or {last}."
