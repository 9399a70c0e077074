import base64
import json
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from PIL import Image, ImageOps

from tests.images_support import asking, claiming, noise, saved
from trimtab import InputError
from trimtab.data.images import decode_image, read_image, upright_size
from trimtab.data.messages import read_content
from trimtab.preprocess.scan import RowScan
from trimtab.recipe.data import DataConfig

A, B = saved(noise(seed=1)), saved(noise(seed=2))
URL = "data:image/png;base64," + base64.b64encode(A).decode()
SLOT = {"type": "image"}


@pytest.fixture(autouse=True)
def _files(_alone):
    Path("set/pics").mkdir(parents=True)
    Path("set/pics/a.png").write_bytes(A)
    Path("set/pics/b b.png").write_bytes(B)


def index(train, row_format="rl", **settings):
    data = DataConfig(train=train, **settings)
    return RowScan(data.train, data, "data.train", row_format).index


def of_rows(*rows, row_format="rl", **settings):
    Path("set/rows.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))
    return index("set/rows.jsonl", row_format, **settings)


def user(*parts):
    return [{"role": "user", "content": [{"type": "text", "text": p} if isinstance(p, str) else p for p in parts]}]


@pytest.mark.parametrize(
    "row",
    [
        {"prompt": "Q", "image": "pics/a.png"},
        {"question": "Q", " Images": ["pics\\a.png"]},
        {"prompt": "Q", "image": None, "images": [URL]},
        {"prompt": "Q", "image": URL.rstrip("=")},
        {"prompt": "Q", "image": {"bytes": None, "path": "pics/a.png"}},
        {"prompt": [{"role": "user", "content": "<image>Q"}], "images": [{"image": "pics/a.png"}]},
        {"prompt": user(SLOT | {"text": None}, "Q"), "image": "pics/a.png"},
        {"prompt": user(SLOT | {"image": "pics/a.png"}, "Q")},
        {"prompt": user(SLOT | {"path": "pics/a.png"}, "Q"), "image": ""},
        {"messages": user({"type": "image_url", "image_url": {"url": URL}}, "Q")},
    ],
)
def test_every_spelling_of_an_image_gives_the_same_prompt(row):
    assert of_rows(row)[0].prompt == [asking("Q", A)]


def test_tables_and_python_rows_give_it_too():
    datasets = pytest.importorskip("datasets")
    stored = [{"prompt": "Q", "image": {"bytes": A, "path": "gone.png"}}]
    pq.write_table(pa.Table.from_pylist(stored), "rows.parquet")
    Path("set/rows.csv").write_text("prompt,images\nQ,\"['pics/a.png']\"\n")
    hub = datasets.Dataset.from_list([{"prompt": "Q", "images": [stored[0]["image"]]}])
    hub = hub.cast_column("images", [datasets.Image()])
    given = [
        [{"prompt": "Q", "image": source}]
        for source in (A, Path("set/pics/a.png"), Path("set/pics/a.png").resolve().as_uri())
    ]
    for train in ["rows.parquet", "set/rows.csv", hub, *given]:
        assert index(train)[0].prompt == [asking("Q", A)]
    [message] = index([{"prompt": "Q", "image": noise(seed=1)}])[0].prompt
    assert decode_image(message["content"][0]["image"]) == noise(seed=1)


def test_images_go_where_the_row_puts_them():
    both, (a, b) = ["pics/a.png", "pics/b b.png"], (SLOT | {"image": source} for source in (A, B))
    assert of_rows({"prompt": "Is <image> like <image>?", "images": both})[0].prompt == user("Is ", a, " like ", b, "?")
    assert of_rows({"prompt": user(SLOT | {"index": 1}, SLOT | {"index": 0}), "images": both})[0].prompt == user(b, a)
    assert of_rows({"prompt": "What is <image> in HTML?", "image": None})[0].prompt == "What is <image> in HTML?"
    assert of_rows({"prompt": "Q", "Photo": both[1]}, columns={"image": "photo"})[0].prompt == [asking("Q", B)]


def test_sft_and_dpo_rows_take_images_and_a_folder_may_hold_them():
    answer, image = {"role": "assistant", "content": "A"}, {"image": "pics/a.png"}
    pair = of_rows({"prompt": "Q", "chosen": "A", "rejected": "B"} | image, row_format="dpo")[0]
    assert [conversation.messages[0] for conversation in pair.conversations] == [asking("Q", A)] * 2
    assert of_rows({"text": "A"} | image, row_format="sft")[0].conversations[0].messages == [
        *user(SLOT | {"image": A}),
        answer,
    ]
    of_rows({"question": "Q", "answer": "A", "file_name": "pics/a.png"})
    assert index("set", "sft", columns={"image": "file_name"})[0].conversations[0].messages == [asking("Q", A), answer]


@pytest.mark.parametrize("column", ["history", "system"])
def test_an_image_in_the_history_or_the_system_column_is_loaded_or_refused(column):
    assert of_rows({"prompt": "R", column: user(SLOT | {"image": "pics/a.png"}, "Q")})[0].prompt[0] == asking("Q", A)
    with pytest.raises(InputError, match="line 1: the messages leave 1 place for images"):
        of_rows({"prompt": "R", column: user(SLOT, "Q")})


def showing(role, path=None):
    return [{"role": role, "content": [SLOT | {"image": path} if path else SLOT]}]


SHOWS_B = {"prompt": showing("user", "b.pbm")}
ANSWER, PAIR, BOTH = {"completion": "A"}, {"chosen": "A", "rejected": "B"}, {"images": ["a.pbm", "b.pbm"]}


@pytest.mark.parametrize(
    ("row", "stored"),
    [
        (SHOWS_B | ANSWER | {"system": showing("user", "a.pbm")}, "504222e52e28e02f"),
        (SHOWS_B | ANSWER | {"system": showing("system", "a.pbm")}, "3f01a1929b69377b"),
        (SHOWS_B | ANSWER | {"history": showing("user", "a.pbm")}, "4c45dd30f05d84ad"),
        ({"system": showing("user"), "prompt": showing("user")} | ANSWER | BOTH, "ffde1eb34bbbf190"),
        ({"system": "<image>", "prompt": "<image>"} | ANSWER | BOTH, "17f6f8029b548989"),
        ({"system": showing("user", "a.pbm")} | SHOWS_B | PAIR, "54787dca78e0e012"),
    ],
)
def test_rows_with_images_in_their_context_keep_the_fingerprint_that_the_first_release_stored(row, stored):
    Path("a.pbm").write_bytes(b"P1 1 1 0\n")
    Path("b.pbm").write_bytes(b"P1 1 1 1\n")
    assert index([row], "dpo" if "chosen" in row else "sft", reader_version=1).fingerprint == stored


def test_an_environments_messages_are_read_alike():
    given = [{"role": "tool", "content": [SLOT | {"image": "set/pics/a.png"}, {"type": "text", "text": "Q"}]}]
    assert read_content(given, "reply") == [asking("Q", A) | {"role": "tool"}]


def test_a_changed_image_changes_the_fingerprint():
    before = of_rows({"prompt": "Q", "image": "pics/a.png"}).fingerprint
    Path("set/pics/a.png").write_bytes(B)
    assert index("set/rows.jsonl").fingerprint != before


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        (A[:-40], "is broken"),
        (A[:60] + b"?" + A[61:], "is broken"),
        (saved(noise(99, 99), "JPEG")[:-900], "is broken"),
        (saved(noise(), "WEBP")[:-40], "is broken"),
        (b"", "is broken"),
        (saved(noise(), "EPS"), "is not PNG"),
        (claiming(10_001, 10_000), "10,001 × 10,000 pixels, and 100 megapixels"),
        (claiming(60_000, 60_000), "more than 100 megapixels"),
    ],
    ids=range(8),
)
def test_a_broken_or_oversized_image_names_its_row_and_file(content, cause):
    Path("set/bad.png").write_bytes(content)
    with pytest.raises(InputError, match=rf"rows.jsonl line 2: the image .*bad.png .*{cause}"):
        of_rows({"prompt": "Q", "image": "pics/a.png"}, {"prompt": "Q", "image": "bad.png"})


def test_an_image_at_the_limit_is_taken_in_silence(recwarn):
    assert upright_size(read_image(claiming(10_000, 10_000))) == (10_000, 10_000)
    assert not recwarn


@pytest.mark.parametrize(
    ("row", "cause"),
    [
        ({"image": "a.png"}, r"no image file a.png in .*set\."),
        ({"image": "QUJD" * 2000}, "no image file .* or a data URL"),
        ({"image": "pics"}, "no image file pics"),
        ({"image": "https://example.com/a.png"}, "on the web"),
        ({"image": 7}, "given as int"),
        ({"image": URL[:-41]}, "broken|not valid base64"),
        ({"image": "pics/a.png", "images": [URL]}, "could be image or images"),
        ({"prompt": "<image> <image>", "image": URL}, "leave 2 places for images, and the row has 1"),
        ({"prompt": user(SLOT, "Q")}, "leave 1 place for images, and the row has 0"),
        ({"prompt": [*user("Q"), {"role": "assistant", "content": [SLOT | {"url": URL}]}]}, "no model can write"),
        ({"prompt": user({"type": "video", "video": "a.mp4"})}, "not text or images"),
    ],
)
def test_an_image_that_cannot_be_placed_names_its_row(row, cause):
    with pytest.raises(InputError, match=f"line 1: .*({cause})"):
        of_rows({"prompt": "Q"} | row)


@pytest.mark.parametrize("file_format", ["JPEG", "PNG", "WEBP", "TIFF"])
@pytest.mark.parametrize("orientation", range(10))
def test_exif_orientation_is_applied(file_format, orientation):
    exif = Image.Exif()
    exif[274] = orientation
    plain = decode_image(saved(noise(), file_format))
    plain.info["exif"] = exif.tobytes()
    expected, content = ImageOps.exif_transpose(plain), saved(noise(), file_format, exif=exif)
    assert upright_size(content) == expected.size
    assert decode_image(content).tobytes() == expected.tobytes()


def test_transparent_palette_and_deep_files_look_as_in_a_viewer():
    gray = np.array([[0, 100, 255]], dtype=np.uint8)
    flat = Image.fromarray(gray)
    shaded = Image.merge("RGBA", [Image.new("L", flat.size)] * 3 + [ImageOps.invert(flat)])
    keyed = Image.fromarray(np.array([[0, 1, 2]], dtype=np.uint8))
    keyed.putpalette([0, 0, 0, 100, 100, 100, 255, 0, 0])
    deep = Image.fromarray(gray.astype(np.uint16) * 257)
    for content in [
        saved(shaded),
        saved(shaded.convert("LA")),
        saved(keyed, transparency=2),
        saved(keyed, "GIF", transparency=2),
        *(saved(deep, file_format) for file_format in ("PNG", "TIFF", "PPM")),
        saved(Image.fromarray(gray.astype(np.float32) / 255), "TIFF"),
        saved(flat.convert("CMYK"), "TIFF"),
    ]:
        assert np.asarray(decode_image(read_image(content))).tolist() == [[[0] * 3, [100] * 3, [255] * 3]]
