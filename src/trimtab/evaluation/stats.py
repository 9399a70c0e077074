"""Means over held-out rows, and differences between two of them, with 95% confidence intervals."""

import math
from collections import defaultdict
from collections.abc import Iterable, Sequence
from statistics import fmean

from trimtab.core.records import EvalResult

_Z = 1.959964
_T_OF_FEW = (12.706205, 4.302653, 3.182446, 2.776445, 2.570582, 2.446912, 2.364624, 2.306004)


def summarize(
    values: Sequence[float | None],
    weights: Sequence[float] = (),
    *,
    metric: str = "reward",
    is_loss: bool = False,
    units: Sequence[int] = (),
) -> EvalResult:
    """Wilson's interval for right-or-wrong scores, which stays honest near 0 and 1; otherwise Student's."""
    values = [value if value is not None and math.isfinite(value) else None for value in values]
    rows = [row for row, value in enumerate(values) if value is not None]
    mean = interval = None
    if rows:
        mean, pulls = _mean_and_pulls(values, weights, rows)
        pulls = [math.fsum(unit) for unit in _by_unit(pulls, rows, units)]
        if _is_right_or_wrong(values, weights):
            interval = _wilson(mean, len(pulls))
        elif interval := _student(mean, pulls):
            least, most = _range_of([values[row] or 0.0 for row in rows], is_loss)
            interval = max(least, interval[0]), min(most, interval[1])
    return EvalResult(mean, interval, len(rows), metric, is_loss, values, weights, units=units)


def paired_change(before: EvalResult, after: EvalResult) -> EvalResult:
    """`after` less `before`, over the rows that have a value in both. How hard each row is cancels out."""
    pairs = enumerate(zip(before.values, after.values, strict=True))
    changes = {row: new - old for row, (old, new) in pairs if old is not None and new is not None}
    change = interval = None
    if rows := list(changes):
        (old, old_pulls), (new, new_pulls) = (_mean_and_pulls(s.values, s.weights, rows) for s in (before, after))
        change = new - old
        if _is_right_or_wrong([*before.values, *after.values], after.weights):
            interval = _agresti_min(change, [fmean(unit) for unit in _by_unit(changes.values(), rows, after.units)])
        else:
            pulls = [a - b for a, b in zip(new_pulls, old_pulls, strict=True)]
            interval = _student(change, [math.fsum(unit) for unit in _by_unit(pulls, rows, after.units)])
    return EvalResult(change, interval, len(rows), after.metric, after.is_loss)


def direction(change: EvalResult) -> int:
    """1 if it is for the better, −1 if for the worse, and 0 if it may be chance."""
    if change.interval is None or change.interval[0] <= 0 <= change.interval[1]:
        return 0
    return 1 if (change.interval[0] > 0) != change.is_loss else -1


def pass_at_k(k: int, samples: int, passed: int) -> float:
    """The chance that k of the samples hold one that passed: the unbiased estimator of Chen et al., 2021."""
    return 1 - math.comb(samples - passed, k) / math.comb(samples, k)


def units_of(inputs: Sequence[int]) -> list[int]:
    """Return `EvalResult.units` for rows with these hashes of their inputs. It is empty if they all differ."""
    firsts: dict[int, int] = {}
    units = [firsts.setdefault(each, row) for row, each in enumerate(inputs)]
    return units if len(firsts) < len(units) else []


def _by_unit(numbers: Iterable[float], rows: Sequence[int], units: Sequence[int]) -> list[list[float]]:
    """Group the rows' numbers, so that copies of one row do not narrow an interval."""
    groups: dict[int, list[float]] = defaultdict(list)
    for row, number in zip(rows, numbers, strict=True):
        groups[units[row] if units else row].append(number)
    return list(groups.values())


def _is_right_or_wrong(values: Sequence[float | None], weights: Sequence[float]) -> bool:
    return not weights and set(values) <= {0.0, 1.0, None}


def _range_of(values: Sequence[float], is_loss: bool) -> tuple[float, float]:
    """Scores that all lie from 0 to 1 are taken for shares. An interval from −0.02 would name an impossible mean."""
    if min(values) < 0:
        return -math.inf, math.inf
    return 0.0, 1.0 if max(values) <= 1 and not is_loss else math.inf


def _mean_and_pulls(
    values: Sequence[float | None], weights: Sequence[float], rows: Sequence[int]
) -> tuple[float, list[float]]:
    """The weighted mean, and how far each row pulls it. Rows are the units, however many tokens they have."""
    chosen = [(values[row] or 0.0, weights[row] if weights else 1.0) for row in rows]
    total = math.fsum(weight for _, weight in chosen)
    mean = math.fsum(value * weight for value, weight in chosen) / total
    return mean, [(value - mean) * weight / total for value, weight in chosen]


def _student(centre: float, pulls: Sequence[float]) -> tuple[float, float] | None:
    if (count := len(pulls)) < 2:
        return None
    half = _t_quantile(count - 1) * math.hypot(*pulls) * math.sqrt(count / (count - 1))
    return centre - half, centre + half


def _t_quantile(freedom: int) -> float:
    """At 97.5%. Past the table, the Cornish–Fisher expansion is within 0.0003."""
    if freedom <= len(_T_OF_FEW):
        return _T_OF_FEW[freedom - 1]
    z = _Z
    terms = z, (z**3 + z) / 4, (5 * z**5 + 16 * z**3 + 3 * z) / 96, (3 * z**7 + 19 * z**5 + 17 * z**3 - 15 * z) / 384
    return sum(term / freedom**power for power, term in enumerate(terms))


def _wilson(mean: float, count: int) -> tuple[float, float]:
    weight = _Z**2 / count
    centre = (mean + weight / 2) / (1 + weight)
    half = math.sqrt(weight * mean * (1 - mean) + weight**2 / 4) / (1 + weight)
    return max(0.0, min(mean, centre - half)), min(1.0, max(mean, centre + half))


def _agresti_min(change: float, changes: Sequence[float]) -> tuple[float, float]:
    """Agresti and Min, 2005: half a row is added to each of the four outcomes, so a few rows prove nothing."""
    count, flipped = len(changes) + 2, sum(map(abs, changes)) + 1
    centre = sum(changes) / count
    half = _Z * math.sqrt(flipped - count * centre**2) / count
    return max(-1.0, min(change, centre - half)), min(1.0, max(change, centre + half))
