"""Rows that are passed as a pandas DataFrame."""

import numpy as np
import pytest

import trimtab
from tests.runs_support import outcome, summary
from trimtab.commands.default_folder import python_values_digest
from trimtab.core.frames import plain_rows
from trimtab.preprocess.scan import RowScan
from trimtab.recipe.algorithm_specs import RowFormat

pd = pytest.importorskip("pandas")


def sft(rows, **data):
    return trimtab.Recipe(model="some/model", data={"train": rows, **data}, algorithm={"name": "sft"})


def index_of(rows, **data):
    data = sft(rows, **data).data
    return RowScan(data.train, data, "data.train", RowFormat.EXAMPLES).index


def texts(index):
    return [[message["content"] for message in index[n].conversations[0].messages] for n in range(len(index))]


@pytest.mark.parametrize(
    ("column", "values"),
    [
        (pd.Series(["a", None, np.nan, pd.NA, pd.NaT], dtype=object), ["a", None, None, None, None]),
        (pd.Series(["a", None], dtype="string"), ["a", None]),
        (pd.Series([1, 2], dtype="int8"), [1, 2]),
        (pd.Series([2**60 + 1, None], dtype="Int64"), [2**60 + 1, None]),
        (pd.Series([1, None]), [1, None]),
        (pd.Series([1.0, 2.0]), [1.0, 2.0]),
        (pd.Series([0.1, None], dtype="float32"), [0.1, None]),
        (pd.Series([True, None], dtype="boolean"), [True, None]),
        (pd.Series(["x", None], dtype="category"), ["x", None]),
        (pd.Series([3, None], dtype="category"), [3, None]),
        (pd.Series(pd.cut([1], [0, 5])), ["(0, 5]"]),
        (pd.Series(pd.to_datetime(["2024-03-04", None])), ["2024-03-04", None]),
        (pd.Series(pd.to_datetime(["2024-03-04 10:30Z"])), ["2024-03-04 10:30:00+00:00"]),
        (pd.Series([np.array([[1], [2]]), np.array(["a"]), np.array(7)]), [[[1], [2]], ["a"], 7]),
        (pd.Series([{"n": np.int64(1), "x": [np.float64("nan")]}, b"png"]), [{"n": 1, "x": [None]}, b"png"]),
    ],
)
def test_cells_become_plain_values(column, values):
    # The repr tells 1 from 1.0, from True and from NumPy's types.
    assert repr(plain_rows(pd.DataFrame({"c": column}))) == repr([{"c": value} for value in values])
    assert repr(plain_rows(column)) == repr(values)


def test_rows_are_read_by_position_and_missing_answers_are_dropped():
    frame = pd.DataFrame({0: ["a", "b", "c"], 1: [1, None, 0]}, index=[2, 2, 0])
    index = index_of(frame, columns={"prompt": "0", "answer": "1"})
    assert texts(index) == [["a", "1"], ["c", "0"]] and index.dropped == {"an empty completion": 1}
    series = pd.Series([{"prompt": p, "answer": "x"} for p in "ab"], index=[1, 0])
    assert texts(index_of(series)) == [["a", "x"], ["b", "x"]]


def test_a_named_index_is_a_column():
    frame = pd.DataFrame({"id": ["t7"], "prompt": ["a"], "answer": ["b"]})
    assert index_of(frame.set_index("id"))[0].id == index_of(frame.set_index("id", drop=False))[0].id == "t7"


def test_a_frame_from_parquet_gives_the_files_rows():
    calls = [{"function": {"name": "f", "arguments": {name: 1}}} for name in "ab"]
    turns = [[{"role": "user", "content": "q"}, {"role": "assistant", "tool_calls": [call]}] for call in calls]
    pd.DataFrame({"messages": turns}).to_parquet("rows.parquet")
    index = index_of(pd.read_parquet("rows.parquet"))
    assert index[0].conversations[0].messages[1]["tool_calls"][0]["function"]["arguments"] == {"a": 1}
    assert index[1] == index_of("rows.parquet")[1]


def test_the_fingerprints_depend_only_on_the_values():
    def digests(frame):
        return index_of(frame).fingerprint, python_values_digest(sft(frame))

    frame = pd.DataFrame({"prompt": ["a", "b"], "answer": ["x", "y"], "vector": [np.zeros(2000), np.zeros(2000)]})
    assert digests(frame) == digests(frame.astype({"answer": "category"}).set_axis([5, 3]))
    changed = frame.assign(vector=[np.zeros(2000), np.eye(2000)[1000]])  # NumPy's repr leaves out the middle.
    assert set(digests(frame)).isdisjoint(digests(changed))


@pytest.mark.slow
def test_a_run_on_frames_resumes_as_the_run_on_the_same_dicts(recipe):
    rows = [{"prompt": f"Row {n}", "answer": n} for n in range(8)]
    frame = pd.DataFrame(rows, index=range(8, 0, -1))
    frames = {"train": [frame[:3], frame[3:6]], "eval": frame[6:]}
    trimtab.train(recipe(data={"train": rows[:6], "eval": rows[6:]}, run={"dir": "dicts"}))
    first = trimtab.Recipe(**recipe(data=frames, run={"steps": 1}))
    second = trimtab.Recipe(**recipe(data=frames))
    frame.iloc[0, 0] = "Changed"
    trimtab.train(first)
    trimtab.train(second)
    assert outcome("run")[3] == outcome("dicts")[3] and summary()["fingerprints"] == summary("dicts")["fingerprints"]
    with pytest.raises(trimtab.InputError, match=r"data\.train"):
        trimtab.train(recipe(data=frames | {"train": frame[:6]}, run={"steps": 3}))


@pytest.mark.parametrize(
    ("frame", "message"),
    [
        (pd.DataFrame([["a", "b"]], columns=["prompt", "prompt"]), 'more than one column named "prompt"'),
        (pd.DataFrame([["a", "b"]], columns=[1, "1"]), 'more than one column named "1"'),
        (pd.DataFrame([["a"]], columns=pd.MultiIndex.from_tuples([("x", "y")])), "several levels"),
        (pd.DataFrame({"prompt": []}), "is empty"),
        (pd.Series(["a"]), "row 1: the row is a str"),
    ],
)
def test_a_frame_that_cannot_be_rows_is_refused(frame, message):
    with pytest.raises(trimtab.InputError, match=rf"data\.train.*{message}"):
        index_of(frame)


def test_other_containers_are_told_how_to_become_rows():
    datasets = pytest.importorskip("datasets")
    rows = datasets.Dataset.from_list([{"text": "a"}])
    splits = datasets.DatasetDict(train=rows, test=rows)
    for data in ({"train": splits}, {"train": [splits]}, {"train": {"path": splits}}, {"train": rows, "eval": splits}):
        with pytest.raises(
            trimtab.InputError, match=r'^data\.\S+: a DatasetDict holds splits \(train, test\).*"train"'
        ):
            trimtab.Recipe(model="some/model", data=data)
    with pytest.raises(trimtab.InputError, match="to_pandas"):
        sft(rows.data.table)
