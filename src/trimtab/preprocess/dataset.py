"""The rows that a run trains on and holds out, once those too long for the model are dealt with."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, Generic, TypeVar

from trimtab.data.index import Numbered, Tasks
from trimtab.data.splits import LEFT_OUT, Selection, split_rows
from trimtab.preprocess.examples import Examples
from trimtab.preprocess.image_stats import PictureTally
from trimtab.preprocess.length_limits import FittedRows
from trimtab.preprocess.row_tokens import Encoder
from trimtab.preprocess.scan import RowScan, Size
from trimtab.recipe.algorithm_specs import RowFormat
from trimtab.recipe.data import Data

if TYPE_CHECKING:
    from trimtab.tokenization.chat_tokenizer import ChatTokenizer

RowsT = TypeVar("RowsT", bound=Numbered[Any])


@dataclass(frozen=True)
class SplitDataset(Generic[RowsT]):
    """A run's training rows and held-out rows, with what was learned about them on the way."""

    train: RowsT
    held_out: RowsT | None
    held_out_is_trained_on: bool
    """Whether some held-out row's input is also trained on, so that a score says nothing about unseen rows."""
    held_out_inputs: Sequence[int]
    """A hash of each held-out row's input. Rows that share one are not independent evidence."""
    split_warning: str | None
    fingerprints: dict[str, str]
    dropped: dict[str, Counter[str]]
    lengths: list[Size]
    """In tokens, of the first rows and of the longest. For SFT and DPO, the last is an upper bound for all rows."""
    pictures: PictureTally
    unused_columns: Sequence[str]
    """The columns that were taken for metadata. They reach neither the model nor a reward."""

    def counts(self) -> dict[str, int]:
        dropped = sum(reasons.total() for reasons in self.dropped.values())
        return {"train": len(self.train), "eval": len(self.held_out or ()), "dropped": dropped}


class PromptDataset(SplitDataset[Tasks]):
    """The rows of a job that samples its answers."""

    @property
    def prompt_lengths(self) -> list[int]:
        return [prompt for prompt, _ in self.lengths]


class ExampleDataset(SplitDataset[Examples]):
    """The rows of SFT or DPO."""


def build_dataset(
    scans: Sequence[RowScan], data: Data, codec: "ChatTokenizer", context: int | None
) -> PromptDataset | ExampleDataset:
    """Fit the surveyed rows to the model, and divide them into training rows and held-out rows."""
    encoder, pictures = Encoder(codec, data), PictureTally(codec)
    fitted = {survey.key: FittedRows(survey, data, encoder, context, pictures) for survey in scans}
    train, named_eval = fitted["data.train"], fitted.get("data.eval")
    split = split_rows(data, train.index.inputs, named_eval.index.inputs if named_eval else None)
    dropped = {key: rows.index.dropped.copy() for key, rows in fitted.items()}
    if split.left_out:
        dropped["data.train"][LEFT_OUT] = split.left_out

    def select(rows: FittedRows, numbers: Numbered[int]) -> Any:
        return Selection(rows.index, numbers) if scans[0].kind == RowFormat.PROMPTS else Examples(rows, numbers)

    return (PromptDataset if scans[0].kind == RowFormat.PROMPTS else ExampleDataset)(
        train=select(train, split.train),
        held_out=None if split.held_out is None else select(named_eval or train, split.held_out),
        held_out_is_trained_on=split.held_out_is_trained_on,
        held_out_inputs=split.held_out_inputs,
        split_warning=split.warning,
        fingerprints={key: rows.index.fingerprint for key, rows in fitted.items()},
        dropped={key: reasons for key, reasons in dropped.items() if reasons},
        lengths=[length for rows in fitted.values() for length in rows.lengths],
        pictures=pictures,
        unused_columns=list(scans[0].reader.unused_columns),
    )
