import json
import pickle
import shutil

import numpy as np
import pytest

from benchmarks.random_models import CHAT_TEMPLATE, VISION
from tests.images_support import asking, noise, saved, stock_inputs
from trimtab import InputError
from trimtab.data.errors import RowError
from trimtab.models.files import locate_model
from trimtab.models.spec import read_model_spec
from trimtab.recipe.schema import ChatConfig
from trimtab.tokenization.chat_tokenizer import ChatTokenizer

SIZES = [(24, 16), (5, 40), (33, 33), (100, 49), (1, 1), (3, 3), (90, 4)]


def make_tokenizer(folder, **chat):
    files = locate_model(str(folder), None)
    return ChatTokenizer(files, read_model_spec(files, False), ChatConfig(**chat))


@pytest.mark.parametrize("family", VISION)
def test_tokens_and_pixels_are_the_stock_processors(tiny, family):
    tokenizer, images = make_tokenizer(tiny(family)), [saved(noise(*size)) for size in SIZES]
    messages = [asking("One", *images[:2]), {"role": "assistant", "content": "A"}, asking("Two", *images[2:])]
    tokens, stock = tokenizer.encode_with_images(messages), stock_inputs(tiny(family), messages)
    assert tokens.ids.tolist() == stock["input_ids"][0].tolist()
    places = np.concatenate([image.places for image in tokens.images])
    assert places.tolist() == np.flatnonzero(tokens.ids == tokenizer.vision.token_id).tolist()
    for image, image_bytes in zip(tokens.images[:2], images, strict=False):
        alone = stock_inputs(tiny(family), [asking("", image_bytes)])
        assert len(image.places) == (alone["input_ids"] == tokenizer.vision.token_id).sum()
        assert image.inputs.keys() == {name for name in alone if name.startswith(("pixel_values", "image"))}
        assert "pixel_attention_mask" not in alone or alone["pixel_attention_mask"].all()
        for name, values in image.inputs.items():
            np.testing.assert_array_equal(values, alone[name].numpy(), strict=True)


@pytest.mark.parametrize("edge", [16, 40, 64])
def test_tiles_are_counted_from_the_size_as_the_processor_cuts_them(tiny, tmp_path, edge):
    path = shutil.copytree(tiny("idefics3"), tmp_path / "model") / "preprocessor_config.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | {"size": {"longest_edge": edge}}))
    tokenizer = make_tokenizer(path.parent)
    for size in np.random.default_rng(0).integers(3, 70, (40, 2)).tolist():
        [image] = tokenizer.encode_with_images([asking("Q", saved(noise(*size)))]).images
        assert len(image.places) == 4 * image.inputs["pixel_values"].shape[1]


@pytest.mark.parametrize(
    ("family", "max_pixels", "most"),
    [
        ("idefics3", 256, 4),
        ("smolvlm", 1279, 4),
        ("idefics3", 1280, 20),
        ("qwen2_5_vl", 384, 6),
        ("qwen3_vl", 64, 1),
        ("gemma4", 8959, 70),
        ("gemma4", 8960, 140),
    ],
)
def test_max_pixels_bounds_the_tokens_and_is_saved_for_the_stock_processor(tiny, tmp_path, family, max_pixels, most):
    tokenizer = make_tokenizer(tiny(family), max_pixels=max_pixels, system="S")
    assert tokenizer.vision.count_tokens(tokenizer.vision.largest_size) == most
    assert max(map(tokenizer.vision.count_tokens, [(3, 3), (24, 16), (900, 900), (70, 45)])) <= most
    tokenizer.save(tmp_path)
    messages = [asking("Q", saved(noise(70, 45)))]
    assert tokenizer.encode(messages).tolist() == stock_inputs(tmp_path, messages)["input_ids"][0].tolist()


def test_a_limit_that_cannot_apply_is_refused_or_reported(tiny, caplog):
    with pytest.raises(InputError, match=r"chat\.max_pixels: .*takes none"):
        make_tokenizer(tiny(), max_pixels=100)
    make_tokenizer(tiny("gemma3"), max_pixels=100)
    assert "no fewer than 256 pixels" in caplog.text
    make_tokenizer(tiny("gemma4"), max_pixels=100)
    assert "no fewer than 4,480 pixels" in caplog.text


def test_an_image_waits_and_travels_as_its_file(tiny):
    tokenizer, image_bytes = make_tokenizer(tiny("qwen3_vl"), max_pixels=10**6), saved(noise(300, 200), "JPEG")
    [image] = tokenizer.encode_with_images([asking("Q", image_bytes)]).images
    sent, pixels = pickle.dumps(image), image.inputs["pixel_values"]
    assert len(sent) < 2 * len(image_bytes) < pixels.nbytes / 10
    np.testing.assert_array_equal(pickle.loads(sent).inputs["pixel_values"], pixels)


def test_equal_images_share_their_inputs(tiny):
    tokenizer = make_tokenizer(tiny("qwen3_vl"))
    one, same, other = (
        tokenizer.encode_with_images([asking("Q" * n, saved(noise(seed=n // 2)))]).images[0] for n in range(3)
    )
    assert one.inputs is same.inputs and one.digest == same.digest != other.digest


@pytest.mark.parametrize("family", ["idefics3", "gemma3", "gemma4"])
def test_an_image_tokens_text_in_a_message_stays_text(tiny, family):
    tokenizer = make_tokenizer(tiny(family))
    image, text = saved(noise()), f"{tokenizer.vision.placeholder} and {tokenizer.vision.token}"
    plain, tricky = (tokenizer.encode_with_images([asking(words, image)]) for words in ("Q", text))
    assert (tricky.ids == tokenizer.vision.token_id).sum() == len(plain.images[0].places)
    assert text in tokenizer.decode(tricky.ids.tolist())


def test_what_a_model_cannot_be_shown_is_refused(tiny, tmp_path):
    bare = shutil.copytree(tiny("gemma3"), tmp_path / "bare", ignore=shutil.ignore_patterns("*processor_config.json"))
    for tokenizer, size, cause in [
        (make_tokenizer(tiny()), (8, 8), r"\(llama\) takes none. Choose SmolVLM"),
        (make_tokenizer(tiny("mistral3")), (8, 8), r"\(mistral3\) gets none in trimtab. Choose"),
        (make_tokenizer(tiny("gemma4", vision_config=None, audio_config=None)), (8, 8), r"\(gemma4\) takes none"),
        (make_tokenizer(bare), (8, 8), "has no preprocessor_config.json"),
        (make_tokenizer(tiny("qwen3_vl")), (402, 2), "more than 200 times"),
        (make_tokenizer(tiny("qwen3_vl"), template=CHAT_TEMPLATE), (8, 8), "for 0 of 1 images"),
        (make_tokenizer(tiny("qwen3_vl"), template="none"), (8, 8), "has an image, but no chat template"),
    ]:
        with pytest.raises(RowError, match=cause):
            tokenizer.encode_with_images([asking("Q", saved(noise(*size)))])
