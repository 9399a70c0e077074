"""The file that `generate` writes, and the journal beside it from which a job resumes.

Answers finish out of order, and each goes to the journal at once. The output is made from the input and the journal,
in the input's order. A job that resumes makes it again from the first row, and compares it with the bytes that are
there. So the output is only ever appended to, and a file that holds anything else is never changed.
"""

import filecmp
import hashlib
import json
import os
import time
from collections import Counter
from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import astuple, dataclass
from pathlib import Path
from typing import Any

from filelock import FileLock, Timeout

from trimtab.core.errors import InputError
from trimtab.core.records import Row
from trimtab.inference.input_rows import InputRow, InputRows
from trimtab.inference.writers import LineEncoder, check_suffix, is_parquet, parquet_schema, write_parquet
from trimtab.runs.files import write_atomically

_SYNC_SECONDS = 0.5
_ANOTHER_OUT = "Choose another --out, or delete it."


@dataclass(frozen=True)
class Answer:
    """What the model wrote for one prompt or, if `finish_reason` is `error`, why it could not."""

    completion: str | None
    finish_reason: str
    tokens: int = 0
    """The tokens that were generated for it, which are none if it repeats the answer to an equal prompt."""
    error: str | None = None


@contextmanager
def claim_output(name: str, data: str) -> Iterator[Path]:
    """Check the output's path, and keep every other job from writing to it until the block ends."""
    check_suffix(Path(name), "--out")
    try:
        path, source = Path(name).expanduser().resolve(), Path(data)
        if path.exists() and source.exists() and path.samefile(source):
            raise InputError(f"{name} is the input.", key="--out", remedy="Choose another file.")
        if source.is_dir() and path.is_relative_to(source.resolve()):
            problem = f"{name} is in the folder of the input, so it would be read as input too."
            raise InputError(problem, key="--out", remedy="Choose a file outside it.")
        if path.exists() and not path.is_file():
            raise InputError(f"{name} is not a file.", key="--out", remedy="Choose another --out.")
        path.parent.mkdir(parents=True, exist_ok=True)
        lock = FileLock(_beside(path, "lock"))
        lock.acquire(blocking=False)
    except Timeout:
        remedy = "Wait for it, or choose another --out."
        raise InputError(f"another job is writing {name} now.", key="--out", remedy=remedy) from None
    except (OSError, RuntimeError, ValueError) as error:
        raise InputError(f"cannot write {name}: {getattr(error, 'strerror', None) or error}.", key="--out") from None
    try:
        if _has_content(path) and not _read_header(_beside(path, "job")):
            raise InputError(
                f"{name} exists, and no job of trimtab generate wrote it.", key="--out", remedy=_ANOTHER_OUT
            )
        yield path
    finally:
        with suppress(OSError):  # Windows cannot remove an open file.
            _beside(path, "lock").unlink()
        lock.release()


class OutputFile(ExitStack):
    """One job's output. `job` has a digest of each thing that the answers depend on, and `title` describes it."""

    def __init__(self, path: Path, rows: InputRows, job: Mapping[str, str], title: str) -> None:
        super().__init__()
        self._path, self._journal_path, self._rows = path, _beside(path, "job"), rows
        self._header: dict[str, Any] = {"job": dict(job), "title": title}
        self.renamed = {name: _free_name(name, "input_", rows) for name in ("completion", "finish_reason")}
        self.renamed = {name: new for name, new in self.renamed.items() if new != name}
        """The input's columns that have the name of one that is added, and their names in the output."""
        self.error_column = _free_name("error", "generation_", rows)
        columns = [self.renamed.get(name, name) for name in rows.columns]
        self._added = ["completion", "finish_reason", self.error_column]
        self._raw_column = _free_name("raw_line", "generation_", rows)
        if rows.has_raw_text:
            self._added.append(self._raw_column)
        self._encoder = LineEncoder(path, columns + self._added, bom=rows.is_from_excel)
        self.counts: Counter[str] = Counter()
        """How many rows have been answered, by their `finish_reason`."""
        self.first_error: str | None = None
        self.was_complete = False
        self._pending: dict[int, Answer] = {}
        self._written = self._unchecked_bytes = 0
        self._synced_at = 0.0

    def resume(self) -> None:
        """Take up what an earlier start of this job has left. Raises `InputError` if the output is not this job's."""
        stored = _read_header(self._journal_path)
        is_same_job = stored.get("job") == self._header["job"]
        if stored and not is_same_job:
            self._refuse_other_job(stored)
        if is_same_job and "sha256" in stored and _has_content(self._path):
            if stored["sha256"] != _sha256(self._path):
                raise self._changed_error()
            self.was_complete = True
            return
        if is_parquet(self._path):
            self._schema = parquet_schema(self._example_rows(), self._path)
        if not is_same_job or "sha256" in stored:
            write_atomically(self._journal_path, json.dumps(self._header) + "\n")
        self.callback(self._remove_if_unused, existed=self._path.exists())
        self._journal = self.enter_context(self._journal_path.open("ab"))
        self._unwritten_rows = iter(self._rows)
        if not is_parquet(self._path):
            self._file = self.enter_context(self._path.open("a+b"))
            self._unchecked_bytes = self._file.seek(0, os.SEEK_END)
            self._file.seek(0)
        for number, answer in self._saved_answers():
            self._note(number, answer)
            self._write_ready_rows()
        if self._unchecked_bytes:
            raise self._changed_error()

    def has_answer(self, number: int) -> bool:
        return number < self._written or number in self._pending

    def add(self, number: int, answer: Answer) -> None:
        self._journal.write(json.dumps([number, *astuple(answer)]).encode() + b"\n")
        self._journal.flush()
        self._note(number, answer)
        if time.monotonic() - self._synced_at > _SYNC_SECONDS:
            self._sync()

    def finish(self) -> None:
        """Complete the output, and replace the journal's answers with a record that the job is done."""
        self._sync()
        if is_parquet(self._path):
            whole = _beside(self._path, "whole")
            write_parquet(whole, self._rows_from_journal(), self._schema)
            if _has_content(self._path) and not filecmp.cmp(whole, self._path, shallow=False):
                whole.unlink()
                raise self._changed_error()
            whole.replace(self._path)
        else:
            os.fsync(self._file.fileno())
        self.close()
        done = {"sha256": _sha256(self._path)}
        write_atomically(self._journal_path, json.dumps(self._header | done) + "\n")

    def _remove_if_unused(self, *, existed: bool) -> None:
        """Leave nothing behind if the job ends before its first answer, as when the model does not fit."""
        if not _has_content(self._path) and not _has_answers(self._journal_path):
            self._journal_path.unlink(missing_ok=True)
            if not existed:
                self._path.unlink(missing_ok=True)

    def _note(self, number: int, answer: Answer) -> None:
        if not self.has_answer(number):
            self._pending[number] = answer
            self.counts[answer.finish_reason] += 1
            self.first_error = self.first_error or answer.error

    def _sync(self) -> None:
        """Write the rows whose turn has come. The journal is flushed first, so that the output is never ahead of it."""
        os.fsync(self._journal.fileno())
        self._write_ready_rows()
        if not is_parquet(self._path):
            self._file.flush()
        self._synced_at = time.monotonic()

    def _write_ready_rows(self) -> None:
        while answer := self._pending.pop(self._written, None):
            if not is_parquet(self._path):
                header = b"" if self._written else self._encoder.header()
                self._write(header + self._encoder.row(self._joined(next(self._unwritten_rows), answer)))
            self._written += 1

    def _write(self, content: bytes) -> None:
        """Append to the output, apart from the bytes that an earlier start has written, which must be the same."""
        if known := min(self._unchecked_bytes, len(content)):
            if self._file.read(known) != content[:known]:
                raise self._changed_error()
            self._unchecked_bytes -= known
        if content[known:]:
            self._file.write(content[known:])

    def _joined(self, row: InputRow, answer: Answer) -> Row:
        joined = {self.renamed.get(name, name): value for name, value in row.columns.items()}
        joined |= {"completion": answer.completion, "finish_reason": answer.finish_reason}
        if answer.error:
            joined[self.error_column] = answer.error
        if row.raw_text:
            joined[self._raw_column] = row.raw_text
        return joined

    def _example_rows(self) -> Iterator[Row]:
        """Yield the rows with a stand-in for each answer, so that a column without a type is found before any work."""
        return (self._joined(row, Answer("", "", error="text")) for row in self._rows)

    def _rows_from_journal(self) -> Iterator[Row]:
        saved, early = self._saved_answers(), dict[int, Answer]()
        for number, row in enumerate(self._rows):
            while number not in early:
                early.update([next(saved)])
            yield self._joined(row, early.pop(number))

    def _saved_answers(self) -> Iterator[tuple[int, Answer]]:
        """Yield the journal's answers, and then cut off a line that a kill left unfinished."""
        with self._journal_path.open("rb") as file:
            end = len(file.readline())
            for line in file:
                try:
                    number, *fields = json.loads(line)
                    answer = Answer(*fields)
                except (ValueError, TypeError):
                    break
                if not line.endswith(b"\n") or not isinstance(number, int) or not 0 <= number < self._rows.count:
                    break
                end += len(line)
                yield number, answer
        self._journal.truncate(end)

    def _refuse_other_job(self, stored: Mapping[str, Any]) -> None:
        """Refuse another job's output or saved answers. Deleting the output gives its name up."""
        has_answers = _has_answers(self._journal_path)
        if _has_content(self._path) or (has_answers and (self._path.exists() or is_parquet(self._path))):
            differing = [part for part, digest in self._header["job"].items() if stored["job"].get(part) != digest]
            state = "output" if "sha256" in stored else "unfinished output"
            holder = self._path if self._path.exists() else self._journal_path
            problem = f"{holder} is the {state} of another job ({stored.get('title')}). This one differs in its "
            raise InputError(f"{problem}{' and '.join(differing)}.", key="--out", remedy=_ANOTHER_OUT)

    def _changed_error(self) -> InputError:
        problem = f"{self._path} has been changed since this job wrote it."
        return InputError(problem, key="--out", remedy="Move it away, or choose another --out.")


def _beside(path: Path, kind: str) -> Path:
    return path.with_name(f".{path.name}.{kind}")


def _has_content(path: Path) -> bool:
    return path.is_file() and path.stat().st_size > 0


def _has_answers(journal: Path) -> bool:
    with journal.open("rb") as file:
        return bool(file.readline() and file.readline())


def _read_header(journal: Path) -> dict[str, Any]:
    with suppress(FileNotFoundError, ValueError), journal.open("rb") as file:
        if isinstance(header := json.loads(file.readline()), dict) and isinstance(header.get("job"), dict):
            return header
    return {}


def _sha256(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


def _free_name(name: str, prefix: str, rows: InputRows) -> str:
    while name in rows.columns:
        name = prefix + name
    return name
