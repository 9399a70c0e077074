"""Small images, and the stock processor to compare with."""

import io
import json
import struct
import zlib
from pathlib import Path
from unittest.mock import patch

import numpy as np
from PIL import Image


def noise(width=24, height=16, seed=0):
    return Image.fromarray(np.random.default_rng(seed).integers(0, 256, (height, width, 3), dtype=np.uint8))


def saved(image, kind="PNG", **options):
    file = io.BytesIO()
    image.save(file, kind, **options)
    return file.getvalue()


def claiming(width, height):
    """A PNG with right checksums, whose header gives this size and whose data is too short for it."""
    true = saved(noise())
    header = b"IHDR" + struct.pack(">II", width, height) + true[24:29]
    return true[:12] + header + struct.pack(">I", zlib.crc32(header)) + true[33:]


def asking(text, *images):
    parts = [{"type": "image", "image": image} for image in images]
    return {"role": "user", "content": [*parts, {"type": "text", "text": text}]}


def stock_processor(folder):
    """Without its part for video, which needs torchvision."""
    import transformers

    settings = json.loads(Path(folder, "processor_config.json").read_text())
    kind = getattr(transformers, settings.pop("processor_class"))
    if "video_processor" not in kind.get_attributes():
        return transformers.AutoProcessor.from_pretrained(folder)
    tokenizer = transformers.AutoTokenizer.from_pretrained(folder)
    images = transformers.AutoImageProcessor.from_pretrained(folder)
    with (
        patch.object(kind, "check_argument_for_proper_class"),
        patch("transformers.models.smolvlm.processing_smolvlm.num2words", str),
    ):
        parts = dict.fromkeys(kind.get_attributes()) | {"image_processor": images, "tokenizer": tokenizer}
        return kind(*parts.values(), chat_template=tokenizer.chat_template, **settings)


def stock_inputs(folder, messages, *, add_generation_prompt=True):
    """What transformers gives a model for these messages, as tensors."""
    processor = stock_processor(folder)
    as_parts = [m if isinstance(m["content"], list) else asking(m["content"]) | {"role": m["role"]} for m in messages]
    parts = [part for message in as_parts for part in message["content"]]
    images = [Image.open(io.BytesIO(part["image"])) for part in parts if part["type"] == "image"]
    text = processor.tokenizer.apply_chat_template(
        as_parts, tokenize=False, add_generation_prompt=add_generation_prompt
    )
    return processor(text=[text], images=[images], add_special_tokens=False, return_tensors="pt")
