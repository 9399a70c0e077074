"""Finds the role that each column had in the rows of a run. It imports no torch."""

import os
from contextlib import suppress
from itertools import islice

from pydantic import TypeAdapter, ValidationError

from trimtab.core.errors import InputError
from trimtab.data.errors import RowError
from trimtab.data.readers.base import cells_of
from trimtab.data.rows import RowParser
from trimtab.data.sources import open_tables
from trimtab.data.trained_columns import ColumnRoles, TrainedColumns
from trimtab.recipe.algorithm_specs import algorithm_of
from trimtab.recipe.data import DataConfig
from trimtab.recipe.trust import relocate_paths
from trimtab.runs.saved_run import SavedRun

_ROWS_TO_READ = 1000


def trained_columns(run: SavedRun, *, has_new_map: bool = False) -> TrainedColumns:
    """Return the roles that a run has recorded, or else those in its files. A new `data.map` makes its own columns."""
    if not has_new_map:
        with suppress(ValidationError):
            return TrainedColumns(TypeAdapter(ColumnRoles).validate_python(run.folder.summary.get("column_roles")))
        with suppress(ValidationError, InputError, RowError):
            return TrainedColumns(_roles_in_files(run))
    return TrainedColumns(None)


def _roles_in_files(run: SavedRun) -> ColumnRoles | None:
    """Read the first rows of each file again, if that needs no code, no variable and no download."""
    spec = algorithm_of(run.tree)
    data = DataConfig.model_validate(relocate_paths(run.tree, run.relocate_path).get("data"))
    sources = (*data.train, *(data.eval if isinstance(data.eval, tuple) else ()))
    paths = [str(source.path) for source in sources]
    if not spec or data.map or not all("${" not in path and os.path.isfile(path) for path in paths):  # noqa: PTH113
        return None
    parser = RowParser(data, spec.rows)
    for source in sources:
        for table in open_tables(source, "data.train", parser.header_hints, accepts_text=False):
            for _, _, row in islice(table.scan(), _ROWS_TO_READ):
                if isinstance(cells := cells_of(row), dict):
                    parser.schema_of(tuple(cells))
    return parser.column_roles
