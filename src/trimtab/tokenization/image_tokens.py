"""Turns an image into its tokens in the prompt, and into the vision encoder's inputs.

The stock processors of most families need torchvision, for video. So only the image processor is stock, and each
family's text is written here. That text follows from an image's size, so lengths are known without decoding it.
"""

import hashlib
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
from trimtab.models.families import FAMILIES, ImageLayout
from trimtab.models.files import ModelFiles, read_json, write_json
from trimtab.models.spec import ModelSpec, find_image_support
from trimtab.models.vision_encoder import image_support, patch_positions, pooled_token_budget, tokens_per_tile

log = logging.getLogger(__name__)


class _LazyInputs(Mapping[str, NDArray[Any]]):
    """An image's inputs, whose pixels are computed at each read. For SmolVLM they would take 51 MiB per image."""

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
    """A model's image processor, with the text that its family writes for an image. Each layout has a subclass."""

    placeholder: str
    """What a chat template writes for an image."""
    largest_size: ImageSize
    """No image has more tokens than one of this size."""

    def __init__(self, folder: Path, config: Any, tokenizer: Any, processor: Any) -> None:
        self._folder, self._config, self._tokenizer, self._processor = folder, config, tokenizer, processor
        self.token_id: int = config.image_token_id
        self.token = self.placeholder = self._token_text(self.token_id)
        self._inputs_by_digest = WeakValueDictionary[str, _LazyInputs]()

    @abstractmethod
    def text(self, size: ImageSize) -> str:
        """Return the text that replaces `placeholder` for an image of this size."""

    @abstractmethod
    def set_max_pixels(self, max_pixels: int | None) -> int:
        """Make the processor stay within `max_pixels`. Return the lowest limit that it can meet."""

    def count_tokens(self, size: ImageSize) -> int:
        """Return the number of tokens whose embeddings come from the vision encoder."""
        return self.text(size).count(self.token)

    def expand_placeholders(self, rendered: str, images: Sequence[bytes]) -> str:
        first, *rest = rendered.split(self.placeholder)
        if len(rest) != len(images):
            problem = f"the chat template writes {self.placeholder} for {len(rest)} of {len(images)} images."
            remedy = "Move the images to a user's message, or set a chat.template that shows them."
            raise RowError(problem, remedy=remedy)
        return first + "".join(self.text(upright_size(file)) + after for file, after in zip(images, rest, strict=True))

    def prepare_images(self, ids: Ids, images: Sequence[bytes]) -> tuple[Image, ...]:
        """Pair the images with their tokens in `ids`, in order, for as many of them as `ids` has tokens for."""
        places = np.flatnonzero(ids == self.token_id)
        prepared = []
        for image in images:
            size = upright_size(image)
            count = self.count_tokens(size)
            if len(places) < count:
                break
            digest = hashlib.sha256(image).hexdigest()
            if (inputs := self._inputs_by_digest.get(digest)) is None:
                check_png_data(image)
                inputs = self._inputs_by_digest[digest] = _LazyInputs(image, self._processor, self._other_inputs(size))
            prepared.append(Image(digest, places[:count], inputs))
            places = places[count:]
        return tuple(prepared)

    def is_compatible_with(self, other: "VisionProcessor | None") -> bool:
        """Whether another model can take the images that are prepared for this one."""
        return other is not None and self._geometry() == other._geometry()

    def save(self, folder: Path) -> None:
        """Write the files that `AutoProcessor` reads beside the tokenizer's, with `max_pixels` applied."""
        self._processor.save_pretrained(folder)
        if (source := self._folder / "processor_config.json").is_file():
            settings = read_json(source)
            settings.pop("chat_template", None)  # It would override the one saved with the tokenizer.
            if "image_processor" in settings:
                settings["image_processor"] = read_json(folder / "preprocessor_config.json")
            write_json(folder / source.name, settings)
        if (source := self._folder / "video_preprocessor_config.json").is_file():
            shutil.copyfile(source, folder / source.name)

    def _geometry(self) -> list[Any]:
        encoder_keys = ("image_size", "patch_size", "temporal_patch_size", "spatial_merge_size", "pooling_kernel_size")
        return [
            *(getattr(self._config.vision_config, name, None) for name in encoder_keys),
            *(getattr(self._config, name, None) for name in ("image_token_id", "scale_factor", "mm_tokens_per_image")),
            np.round([self._processor.image_mean, self._processor.image_std], 4).tolist(),
        ]

    def _other_inputs(self, size: ImageSize) -> dict[str, NDArray[Any]]:
        """Return the vision encoder's inputs other than `pixel_values`."""
        return {}

    def _token_text(self, token_id: int) -> str:
        if (token := self._tokenizer.convert_ids_to_tokens(token_id)) is None:
            problem = f"its tokenizer lacks the image token, {token_id}."
            raise InputError(problem, key="model", remedy="Use the model's own tokenizer.")
        return str(token)


class _TileProcessor(VisionProcessor):
    """SmolVLM and Idefics3 scale every image, however small, to a grid of tiles, and add a thumbnail as one more."""

    _BOUNDARY = "<fake_token_around_image>"
    _MAX_TILES_ACROSS = 4

    def text(self, size: ImageSize) -> str:
        tile = self.token * tokens_per_tile(self._config)
        columns, rows = self._grid(size)
        thumbnail = f"{self._BOUNDARY}<global-img>{tile}{self._BOUNDARY}"
        lines = (
            "".join(f"{self._BOUNDARY}<row_{row}_col_{column}>{tile}" for column in range(1, columns + 1))
            for row in range(1, rows + 1)
        )
        return thumbnail if columns == rows == 1 else "\n".join([*lines, "", thumbnail])

    def set_max_pixels(self, max_pixels: int | None) -> int:
        processor = self._processor
        tile = processor.max_image_size["longest_edge"]
        if max_pixels is not None:
            across = min(math.isqrt(max(0, max_pixels // tile**2 - 1)), self._MAX_TILES_ACROSS)
            processor.do_image_splitting = across > 1
            if across > 1:
                processor.do_resize, processor.size.longest_edge = True, across * tile
        self.largest_size = (processor.size.longest_edge,) * 2
        return int(tile**2)

    def _grid(self, size: ImageSize) -> ImageSize:
        from transformers.models.idefics3.image_processing_pil_idefics3 import get_resize_output_image_size

        processor = self._processor
        width, height = size
        if not processor.do_image_splitting:
            return 1, 1
        if processor.do_resize:
            height, width = get_resize_output_image_size(np.empty((0, height, width)), processor.size.longest_edge)
        # The longer side grows to whole tiles and takes the other with it, rounded as the processor rounds it.
        tile = processor.max_image_size["longest_edge"]
        ratio = width / height
        long = math.ceil(max(width, height) / tile)
        short = math.ceil(int(long * tile / ratio if width >= height else long * tile * ratio) / tile)
        if not short:
            problem = f"an image of {size[0]:,} × {size[1]:,} pixels is too thin for this model."
            raise RowError(problem, remedy="Pad it.")
        return (long, short) if width >= height else (short, long)


class _PatchProcessor(VisionProcessor):
    """Qwen-VL keeps an image's aspect ratio, and has a token for each square of 28 or 32 pixels."""

    def text(self, size: ImageSize) -> str:
        return self.token * int(self._other_inputs(size)["image_grid_thw"].prod() // self._processor.merge_size**2)

    def set_max_pixels(self, max_pixels: int | None) -> int:
        bounds, side = self._processor.size, self._processor.patch_size * self._processor.merge_size
        self._processor.do_resize = True  # Without it, only sides that are whole numbers of tokens would do.
        if max_pixels is not None:
            bounds.longest_edge = max(max_pixels, side**2)
            # Small images are scaled up to the lower bound and rounded up, which must not pass the upper one.
            bounds.shortest_edge = min(bounds.shortest_edge, bounds.longest_edge // 4)
        max_tokens = bounds.longest_edge // side**2
        shapes = ((max_tokens // rows, rows) for rows in range(math.isqrt(max_tokens), 0, -1))
        columns, rows = max((shape for shape in shapes if shape[0] <= 200 * shape[1]), key=math.prod)
        self.largest_size = columns * side, rows * side
        return int(side**2)

    def _other_inputs(self, size: ImageSize) -> dict[str, NDArray[Any]]:
        from transformers.models.qwen2_vl.image_processing_pil_qwen2_vl import smart_resize

        bounds, patch = self._processor.size, self._processor.patch_size
        try:
            height, width = smart_resize(
                size[1], size[0], patch * self._processor.merge_size, bounds.shortest_edge, bounds.longest_edge
            )
        except ValueError:
            raise RowError(
                f"an image is {size[0]:,} × {size[1]:,} pixels, and this model takes none that is more than 200 times "
                "as long as it is wide.",
                remedy="Crop or pad it.",
            ) from None
        return {"image_grid_thw": np.array([[1, height // patch, width // patch]], dtype=np.int64)}


class _SquareProcessor(VisionProcessor):
    """Gemma 3 scales every image to one square."""

    def __init__(self, *arguments: Any) -> None:
        super().__init__(*arguments)
        self.placeholder = self._token_text(self._config.boi_token_id)
        self._processor.do_pan_and_scan = False

    def text(self, size: ImageSize) -> str:
        tokens = self.token * self._config.mm_tokens_per_image
        return f"\n\n{self.placeholder}{tokens}{self._token_text(self._config.eoi_token_id)}\n\n"

    def set_max_pixels(self, max_pixels: int | None) -> int:
        self.largest_size = self._processor.size.width, self._processor.size.height
        return math.prod(self.largest_size)


class _PooledProcessor(VisionProcessor):
    """Gemma 4 keeps an image's aspect ratio, and scales it up or down to fill a budget of tokens of 48 × 48 pixels."""

    def text(self, size: ImageSize) -> str:
        tokens = self.token * (math.prod(self._grid(size)) // self._processor.pooling_kernel_size**2)
        return f"{self._token_text(self._config.boi_token_id)}{tokens}{self._token_text(self._config.eoi_token_id)}"

    def set_max_pixels(self, max_pixels: int | None) -> int:
        processor = self._processor
        side = processor.patch_size * processor.pooling_kernel_size
        processor.do_resize = True  # Without it, only sides that are whole numbers of tokens would do.
        if max_pixels is not None:
            processor.max_soft_tokens = pooled_token_budget(max_pixels, side)
        self.largest_size = processor.max_soft_tokens * side, side
        return int(pooled_token_budget(0, side) * side**2)

    @property
    def _max_patches(self) -> int:
        return int(self._processor.max_soft_tokens * self._processor.pooling_kernel_size**2)

    def _other_inputs(self, size: ImageSize) -> dict[str, NDArray[Any]]:
        positions = patch_positions(*self._grid(size))
        padding = (0, self._max_patches - len(positions)), (0, 0)
        return {"image_position_ids": np.pad(positions, padding, constant_values=-1)[None]}

    def _grid(self, size: ImageSize) -> ImageSize:
        """Return the number of columns and rows of patches."""
        from transformers.models.gemma4.image_processing_pil_gemma4 import get_aspect_ratio_preserving_size

        patch, pool = self._processor.patch_size, self._processor.pooling_kernel_size
        height, width = get_aspect_ratio_preserving_size(size[1], size[0], patch, self._max_patches, pool)
        return width // patch, height // patch


_PROCESSORS: dict[ImageLayout, type[VisionProcessor]] = {
    ImageLayout.TILES: _TileProcessor,
    ImageLayout.PATCHES: _PatchProcessor,
    ImageLayout.SQUARE: _SquareProcessor,
    ImageLayout.POOLED: _PooledProcessor,
}


def load_vision_processor(
    files: ModelFiles, spec: ModelSpec, tokenizer: Any, max_pixels: int | None
) -> VisionProcessor | None:
    """Return None for a model that takes no images in trimtab, or that was saved without its image processor."""
    from transformers import AutoImageProcessor

    if not spec.takes_images or (folder := files.processor_folder) is None:
        return None
    try:
        processor = AutoImageProcessor.from_pretrained(folder, backend="pil", trust_remote_code=False)
    except Exception as error:
        problem = f"the image processor in {folder} cannot be loaded: {first_line(error)}"
        raise InputError(problem, key="model") from None
    vision = _PROCESSORS[image_support(spec.config).layout](folder, spec.config, tokenizer, processor)
    min_pixels = vision.set_max_pixels(max_pixels)
    if max_pixels is not None and max_pixels < min_pixels:
        warning = "chat.max_pixels: this model takes no fewer than %s pixels, so that is the limit."
        log.warning(warning, f"{min_pixels:,}")
    return vision


def no_vision_reason(files: ModelFiles, config: Any) -> tuple[str, str]:
    """Return why `load_vision_processor` would find no processor for this model, and what a user can do about it."""
    if files.text_only:
        problem = f"{files.name} is loaded without a vision encoder, because it was trained or saved without one."
        return problem, "Start a new run from a model that has one. `trimtab export --to hf` keeps a base model's."
    if find_image_support(config) and files.processor_folder is None:
        return f"{files.name} has no preprocessor_config.json.", "Add it with its processor's save_pretrained."
    fact = "gets none in trimtab" if getattr(config, "vision_config", None) else "takes none"
    *titles, last = dict.fromkeys(family.images.title for family in FAMILIES.values() if family.images)
    return f"{files.name} ({config.model_type}) {fact}.", f"Choose {', '.join(titles)} or {last}."
