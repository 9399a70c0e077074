"""Turns a pandas DataFrame into rows of plain Python values. pandas is never imported, since it is optional."""

import sys
from collections import Counter
from collections.abc import Mapping
from datetime import date, datetime, time, timedelta
from typing import Any

from trimtab.core.errors import InputError

_EXACT_FLOAT_INTEGERS = 2**53


class FrameRows(list[dict[str, Any]]):
    """The rows of a DataFrame, copied so that later changes to the frame do not reach them."""


def plain_rows(value: Any) -> Any:
    """Return a DataFrame as a list of dicts, and a Series as a list of its values. Anything else is returned as it is.

    Rows are taken by position. An index becomes a column only if it has a name that no column has.
    """
    pandas = sys.modules.get("pandas")
    if pandas and isinstance(value, pandas.Series):
        return _column_values(value)
    if not (pandas and isinstance(value, pandas.DataFrame)):
        return value
    if value.columns.nlevels > 1:
        raise InputError("the DataFrame has several levels of column names.", remedy="Give each column one name.")
    names = [str(name) for name in value.columns]
    if repeated := [name for name, count in Counter(names).items() if count > 1]:
        raise InputError(f'the DataFrame has more than one column named "{repeated[0]}".', remedy="Rename or drop one.")
    columns = {
        str(name): value.index.get_level_values(level).to_series()
        for level, name in enumerate(value.index.names)
        if name is not None
    }
    columns |= {name: value.iloc[:, position] for position, name in enumerate(names)}
    rows = zip(*map(_column_values, columns.values()), strict=True)
    return FrameRows(dict(zip(columns, cells, strict=True)) for cells in rows)


def _column_values(column: Any) -> list[Any]:
    values = [_plain(cell) for cell in column.array]
    # pandas stores whole numbers as floats once one is missing, and a model must not learn the label 1 as "1.0".
    if column.hasnans and all(map(_is_whole_or_missing, values)):
        return [None if cell is None else int(cell) for cell in values]
    return values


def _is_whole_or_missing(cell: Any) -> bool:
    return cell is None or (isinstance(cell, float) and cell.is_integer() and abs(cell) <= _EXACT_FLOAT_INTEGERS)


def _plain(cell: Any) -> Any:
    """Return a cell without the types of pandas and NumPy. A missing value becomes None, and a date its text."""
    if type(cell) is str:
        return cell
    pandas, numpy = sys.modules["pandas"], sys.modules["numpy"]
    if isinstance(cell, Mapping):
        return {key: _plain(item) for key, item in cell.items()}
    if isinstance(cell, list | tuple) or (isinstance(cell, numpy.ndarray) and cell.ndim):
        return [_plain(item) for item in cell]
    if isinstance(cell, numpy.ndarray):
        return _plain(cell[()])
    if pandas.isna(cell) is True:
        return None
    if isinstance(cell, numpy.datetime64):
        cell = pandas.Timestamp(cell)
    if isinstance(cell, datetime) and cell.time() == time() and cell.tzinfo is None:
        return cell.date().isoformat()
    if isinstance(cell, date | time | timedelta | numpy.timedelta64 | pandas.Period | pandas.Interval):
        return str(cell)
    if isinstance(cell, numpy.floating):
        return float(str(cell))  # float32's 0.1 would otherwise become 0.10000000149.
    return cell.item() if isinstance(cell, numpy.generic) else cell
