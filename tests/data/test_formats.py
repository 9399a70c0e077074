"""Compressed files, encodings, workbooks, Parquet and hub datasets, and the limits on each."""

import bz2
import datetime
import gzip
import json
import lzma
import zipfile
from pathlib import Path

import openpyxl
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from tests.data.test_readers import ROWS, as_csv, as_jsonl, index, read
from tests.images_support import noise, saved
from trimtab import InputError
from trimtab.data.readers import contents, parquet

COMPRESS = {
    "gz": gzip.compress,
    "bz2": bz2.compress,
    "xz": lzma.compress,
    "zst": lambda content: pa.compress(content, "zstd", asbytes=True),
}


def prompts(source):
    return [task.prompt for task in index(source)]


def as_parquet(rows, **options):
    stream = pa.BufferOutputStream()
    pq.write_table(pa.Table.from_pylist(rows), stream, **options)
    return stream.getvalue().to_pybytes()


@pytest.mark.parametrize("suffix", COMPRESS)
def test_a_compressed_file_gives_its_rows_or_says_that_it_is_cut_short(suffix):
    plain = {"a.jsonl": as_jsonl().encode(), "a.TSV": as_csv(delimiter="\t").encode("utf-16")}
    for name, content in (plain | {"a.parquet": as_parquet(ROWS)}).items():
        assert read(f"{name}.{suffix}", COMPRESS[suffix](content)) == ROWS
    long = as_csv([{"prompt": str(number**3)} for number in range(30_000)]).encode()
    with pytest.raises(InputError, match="cannot be decompressed"):
        read(f"cut.csv.{suffix}", COMPRESS[suffix](long)[:-20])


def test_a_decompression_bomb_is_refused_and_a_limit_reads_only_what_it_needs(monkeypatch):
    monkeypatch.setattr(contents, "EXPANSION_FLOOR", 2**20)
    bomb = gzip.compress(as_jsonl().encode() + (b" " * 999 + b"\n") * 4000)
    with pytest.raises(InputError, match="unpacks to more than 200 times its size"):
        read("a.jsonl.gz", bomb)
    assert read("a.jsonl.gz", bomb, keys={"limit": 3}) == ROWS[:3]


@pytest.mark.parametrize("encoding", ["utf-16-le", "utf-16-be", "utf-32-le"])
def test_text_as_excel_and_powershell_save_it_gives_the_clean_rows(encoding):
    for name, text in {"a.csv": as_csv(delimiter="\t"), "a.jsonl": as_jsonl(), "a.json": json.dumps(ROWS)}.items():
        assert read(name, ("\ufeff" + text.replace("\n", "\r\n")).encode(encoding)) == ROWS


def test_a_legacy_encoding_is_named_and_never_guessed():
    content = "prompt\nЮя\n".encode("cp1251")
    with pytest.raises(InputError, match=r"line 2: not UTF-8.*encoding: cp1252"):
        read("a.csv", content)
    assert read("a.csv", content, keys={"encoding": "cp1251"}) == [{"prompt": "Юя"}]
    with pytest.raises(ValueError, match="no text encoding is named zip"):
        read("a.csv", content, keys={"encoding": "zip"})


def test_quoted_decides_what_stray_quotes_mean():
    text = 'prompt\tanswer\n"a\t1\nb\t2\nc"\t3\n'
    assert [row["prompt"] for row in read("a.tsv", text, keys={"quoted": False})] == ['"a', "b", 'c"']
    assert read("a.tsv", text, keys={"quoted": True}) == [{"prompt": "a\t1\nb\t2\nc", "answer": "3"}]
    assert read("a.tsv", 'prompt\tanswer\n"def f():\n\treturn 1"\t1\n')[0]["prompt"] == "def f():\n\treturn 1"


@pytest.mark.parametrize("keys", [{"sheet": "A"}, {"quoted": False}, {"split": "test"}, {"flat": True}])
def test_a_key_that_does_nothing_to_this_file_is_refused(keys):
    with pytest.raises(InputError, match=f"{next(iter(keys))} applies only to"):
        read("a.jsonl", as_jsonl(), keys=keys)


def workbook(**sheets):
    book = openpyxl.Workbook()
    book.remove(book.active)
    for title, rows in sheets.items():
        sheet = book.create_sheet(title)
        for row in rows:
            sheet.append(row)
    book.save("a.xlsx")
    return book


def test_a_workbook_gives_the_rows_of_the_sheet_that_has_them():
    table = [["My quiz"], [], [None, " question", "answer"], [], *([None, *row.values()] for row in ROWS)]
    workbook(Notes=[["Written in May"]], Quiz=table)
    assert [task.row for task in index("a.xlsx")] == ROWS
    workbook(Train=table, Test=[["prompt"], ["held out"]])
    with pytest.raises(InputError, match="any of the sheets Train, Test"):
        index("a.xlsx")
    assert prompts({"path": "a.xlsx", "sheet": "test"}) == ["held out"]


def test_a_workbooks_cells_are_the_text_that_was_typed():
    values = [7.0, 0.1 + 0.2, True, datetime.date(2024, 3, 4), 0.07, 7, "a_x000D_\nb"]
    book = workbook(A=[["prompt"], *([value] for value in values)])
    book["A"]["A6"].number_format, book["A"]["A7"].number_format = "0%", "000"
    book.save("a.xlsx")
    assert prompts("a.xlsx") == ["7", "0.3", "TRUE", "2024-03-04", "7%", "007", "a\nb"]


def test_a_formula_that_was_never_calculated_is_named():
    workbook(A=[["prompt", "Total", "answer"], ["a", 1, 1], ["b", "#N/A", "=1+1"]])
    with pytest.raises(InputError, match=r"sheet A row 3: .*C3 has never been"):
        index("a.xlsx")


def test_a_workbook_that_unpacks_too_far_is_refused():
    workbook(A=[["prompt"], ["a"]])
    with zipfile.ZipFile("a.xlsx", "a", zipfile.ZIP_DEFLATED) as archive:
        archive.writestr("xl/large.xml", b" " * 2**26)
    with pytest.raises(InputError, match="unpacks to more than"):
        index("a.xlsx")


def test_a_row_of_a_large_row_group_is_fetched_without_reading_the_group(monkeypatch):
    rows = [{"prompt": [{"role": "user", "content": f"p{number}" * 9}]} for number in range(6000)]
    Path("a.parquet").write_bytes(as_parquet(rows, row_group_size=4500))
    indexed = index("a.parquet")
    assert indexed[5999].row == rows[5999]
    monkeypatch.delattr(pq, "ParquetFile")
    assert [indexed[number].row for number in (0, 1023, 1024, 4499)] == [rows[n] for n in (0, 1023, 1024, 4499)]


def test_a_long_value_that_rows_share_is_decoded_a_few_rows_at_a_time(monkeypatch):
    monkeypatch.setattr(parquet, "_BATCH_BYTES", 10_000)
    sizes, check = [], parquet.ParquetFile._check_row_sizes
    monkeypatch.setattr(parquet.ParquetFile, "_check_row_sizes", lambda *a: sizes.append(a[1].nbytes) or check(*a))
    for cell in ("x" * 2000, [{"role": "user", "content": "x" * 2000}]):
        assert len(read("a.parquet", as_parquet([{"prompt": cell}] * 100))) == 100
    assert max(sizes) < 20_000


def test_parquet_that_repeats_a_long_value_without_end_is_refused(monkeypatch):
    monkeypatch.setattr(parquet, "EXPANSION_FLOOR", 2**20)
    with pytest.raises(InputError, match="more than 10,000 times its size"):
        read("a.parquet", as_parquet([{"prompt": "x" * 100_000}] * 200, compression="zstd"))


@pytest.mark.parametrize("others", [0, 50])
def test_a_parquet_row_past_the_size_limit_is_refused(monkeypatch, others):
    monkeypatch.setattr(parquet, "MAX_ROW_BYTES", 10_000)
    with pytest.raises(InputError, match=f"row {others + 1}: .*larger than 64 MiB"):
        read("a.parquet", as_parquet([{"prompt": "a"}] * others + [{"prompt": "x" * 20_000}]))


@pytest.mark.parametrize("change", [lambda path: path.write_bytes(as_parquet(ROWS[::-1][:3])), Path.unlink])
@pytest.mark.parametrize("name", ["a.parquet", "a.jsonl"])
def test_a_run_keeps_a_small_file_and_stops_if_a_large_one_changes(monkeypatch, name, change):
    Path(name).write_bytes(as_parquet(ROWS) if name == "a.parquet" else as_jsonl().encode())
    kept = index(name)
    monkeypatch.setattr(contents, "_MAX_COPIED_FILE_BYTES", 0)
    in_place = index(name)
    change(Path(name))
    assert [task.row for task in kept] == ROWS
    with pytest.raises(InputError, match=f"{name} changed during the run"):
        in_place[0]


def test_a_run_stops_if_an_image_file_changes():
    noise().save("a.png")
    indexed = index([{"prompt": "a", "image": None}, {"prompt": "b", "image": "a.png"}, {"prompt": "c", "image": None}])
    before = Path("a.png").read_bytes()
    noise().rotate(180).save("a.png")
    with pytest.raises(InputError, match=r"The image a\.png changed during the run"):
        indexed[1]
    Path("a.png").write_bytes(before)
    assert len(list(indexed)) == 3


@pytest.fixture
def hub(monkeypatch, tmp_path):
    """`some/quiz` is a dataset whose second shard is broken, so reading all of it fails."""
    datasets = pytest.importorskip("datasets")
    Path("hub").mkdir()
    Path("hub/train-0.parquet").write_bytes(as_parquet([{"prompt": f"p{number}"} for number in range(20)]))
    Path("hub/train-1.parquet").write_bytes(b"broken")
    load = datasets.load_dataset
    monkeypatch.setattr(datasets.config, "HF_UPDATE_DOWNLOAD_COUNTS", False)
    monkeypatch.setattr(
        datasets, "load_dataset", lambda _, subset, **given: load(str(tmp_path / "hub"), cache_dir="cache", **given)
    )


def test_a_limit_or_a_slice_reads_only_what_it_needs_of_a_hub_dataset(hub):
    assert prompts({"path": "some/quiz", "limit": 2}) == prompts("some/quiz:train[:2]") == ["p0", "p1"]
    assert prompts({"path": "some/quiz", "split": "train[5:9]", "limit": 2}) == ["p5", "p6"]
    assert prompts("some/quiz:train[18:19]") == ["p18"]
    with pytest.raises(InputError, match="could not be loaded from the hub"):
        index("some/quiz")
    Path("hub/train-1.parquet").unlink()
    assert prompts("some/quiz:train[:10%]") == ["p0", "p1"]


def test_streamed_images_stay_the_bytes_of_their_files(hub):
    import datasets

    image = saved(noise())
    rows = datasets.Dataset.from_list([{"prompt": "a", "image": {"bytes": image, "path": None}}] * 3)
    rows.cast_column("image", datasets.Image()).to_parquet("hub/train-0.parquet")
    assert [task.row["image"]["bytes"] for task in index("some/quiz:train[:2]")] == [image] * 2
