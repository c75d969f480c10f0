"""Guess what one column holds, from its name, its type and a sample of its values."""

import re
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from etl.features.lists import is_list, items_of
from etl.features.numbers.vector import vector_items
from etl.parsing.amounts import read_amounts
from etl.parsing.literals import LIST_START, MalformedList, read_list
from etl.parsing.number_formats import INVALID, NoNumberFormat, examples_of, number_format
from etl.parsing.numbers import has_equal_codes, read_floats
from etl.parsing.times import EARLIEST, LATEST, NO_TIME, POSIX_EARLIEST_YEAR, read_times
from etl.parsing.typed import is_number, is_time
from etl.sources.listing import IMAGE_SUFFIXES
from etl.sources.media.corpus import AUDIO_SUFFIXES
from etl.storage.arrays import to_numpy
from etl.vocabulary.values import canonical, canonical_type

# Fewer rows than this do not show that a column's values are unique, or that it has only one.
_MIN_ROWS = 50
_MAX_CLASSES = 20
_ID_NAME = re.compile(r"(?i:(^|[\W_])(id|uuid|key|code|zip|postcode|type|index|idx)$)|[a-z](ID|Id|Code|Type)$")
_DOTTED_CODE_NAME = re.compile(r"(?i:(^|[\W_])(code|icd[\w-]*|diag(nosis)?[\W_]?\d*|version)$)|[a-z](Code|Version)$")
_AUDIO_START = re.compile(rb"RIFF....WAVE|fLaC|OggS|ID3|\xff[\xf2\xf3\xfa\xfb]|NIST_1A", re.S)
_IMAGE_START = re.compile(
    rb"\xff\xd8\xff|\x89PNG|GIF8|RIFF....WEBP|II\*\0|MM\0\*|BM....\0{4}|....ftyp(avif|heic)", re.S
)


class Guess(NamedTuple):
    kind: str
    """A feature type, a finer kind of one, or `out` for a column that is left out."""
    why: str
    options: dict[str, Any] = {}  # noqa: RUF012


def guess_column(name: str, values: pa.Array) -> Guess:
    kind = values.type
    present = values.filter(pc.invert(pc.is_null(values, nan_is_null=True)))
    if not len(present):
        return Guess("out", "it has no value in the sample")
    if _holds_files(present, AUDIO_SUFFIXES, _AUDIO_START):
        return Guess("audio", "it names or holds audio files")
    if _holds_files(present, IMAGE_SUFFIXES, _IMAGE_START):
        return Guess("image", "it names or holds images")
    if pa.types.is_struct(kind):
        return Guess("out", "its fields are taken one by one")
    if is_list(kind):
        return _guess_lists(values)
    if canonical_type(kind) is None or pa.types.is_time(kind) or pa.types.is_duration(kind):
        return Guess("out", f"it holds {kind}, which `type: copy` would keep as it is")
    distinct = pc.count_distinct(canonical(present)).as_py()
    if distinct == 1 and len(present) == len(values) >= _MIN_ROWS:
        return Guess("out", "it has one value throughout the sample")
    unique = len(present) >= _MIN_ROWS and distinct >= 0.95 * len(present)
    if is_time(kind):
        micros = to_numpy(present.cast(pa.timestamp("us", getattr(kind, "tz", None)), safe=False))
        if micros.min() < EARLIEST or micros.max() >= LATEST:
            return Guess("out", "it holds times outside the years 1 to 9999")
        timed = pa.types.is_timestamp(kind) and pc.any(pc.not_equal(pc.hour(present), 0)).as_py()
        return Guess("time" if timed else "day", "dates")
    if is_number(kind):
        return _guess_numbers(name, to_numpy(present.cast(pa.float64(), safe=False)), unique)
    if kind == pa.string():
        return _guess_numeric_text(name, present, distinct) or _guess_text(values, present, distinct, unique)
    return Guess("out", "an id: nearly every value is different") if unique else Guess("category", "few values")


def guess_target(values: pa.Array) -> Guess:
    if values.type == pa.string() and _has_amounts(values):
        return Guess("target", "amounts or percentages, so a regression; `type: label` would make classes")
    if is_number(values.type):
        numbers = to_numpy(values.drop_null().cast(pa.float64(), safe=False))
        numbers = numbers[np.isfinite(numbers)]
        if len(np.unique(numbers)) > _MAX_CLASSES or (numbers % 1).any():
            return Guess("target", "many different numbers, so a regression; `type: label` would make classes")
    if canonical_type(values.type) is None:
        return guess_column("", values)
    return Guess("label", f"{pc.count_distinct(canonical(values)).as_py():,} classes in the sample")


def guess_model_target(values: pa.Array) -> Guess:
    """A target as Hugging Face's models take it: a score on its own scale, and several classes as one vector."""
    guess = guess_target(values)
    if guess.kind == "target":
        return Guess("target", guess.why, {"scale": "none"})
    if guess.options.get("type") != "category":
        return guess
    if is_list(values.type) and pa.types.is_integer(values.type.value_type):
        items, lengths = items_of(values)
        if lengths.min() == lengths.max() and set(items.unique().to_pylist()) <= {0, 1}:
            return Guess("list", "a 0 or a 1 for each class", {"type": "vector", "size": int(lengths[0])})
    why = "several classes a row, as a vector with a 1 for each. Its first two places are for missing and unknown ones"
    return Guess("list", why, guess.options | {"encoding": "multi_hot"})


def _holds_files(present: pa.Array, suffixes: frozenset[str], start: re.Pattern[bytes]) -> bool:
    """Whether the values are paths with one of the `suffixes`, or the bytes of files that `start` so."""
    if pa.types.is_struct(present.type):
        fields = present.flatten() if set(present.type.names) == {"bytes", "path"} else []
        return any(_holds_files(field.drop_null(), suffixes, start) for field in fields)
    if present.type == pa.string():
        return bool(pc.all(pc.match_substring_regex(present, rf"(?i)\.({'|'.join(suffixes)})$")).as_py())
    return present.type == pa.binary() and len(present) > 0 and all(start.match(v) for v in present[:8].to_pylist())


def _guess_numbers(name: str, numbers: np.ndarray, unique: bool) -> Guess:
    numbers = numbers[np.isfinite(numbers)]
    if not len(numbers):
        return Guess("out", "it has no finite value in the sample")
    if not (numbers % 1).any():
        counts_up = len(numbers) >= _MIN_ROWS and (np.diff(numbers) == 1).mean() > 0.9
        if counts_up or (unique and _ID_NAME.search(name)):
            return Guess("out", "an id: nearly every value is different")
        if _ID_NAME.search(name):
            return Guess("category", "whole numbers named like ids or codes")
    elif _DOTTED_CODE_NAME.search(name) and not unique:
        return Guess("category", "numbers named like codes")
    return _by_skew(numbers)


def _by_skew(numbers: np.ndarray) -> Guess:
    largest = np.abs(numbers).max()
    scaled = numbers / (largest or 1)
    centred = scaled - scaled.mean()
    skewed = numbers.min() >= 0 and (centred**3).mean() > 3 * centred.std() ** 3 and largest > 10
    return Guess("count", "numbers with a long tail") if skewed or largest > 1e150 else Guess("number", "numbers")


def _has_amounts(texts: pa.Array) -> bool:
    """Whether nearly all texts are numbers, and some have a unit, parentheses or grouped digits."""
    amounts = read_amounts(texts)
    numeric = amounts.present & ~amounts.invalid
    decorated = (amounts.units != "") | to_numpy(pc.match_substring_regex(texts, r"^\s*\(|\d,\d{3}").fill_null(False))
    return bool((numeric & decorated).any() and numeric.sum() >= 0.9 * amounts.present.sum())


def _guess_numeric_text(name: str, present: pa.Array, distinct: int) -> Guess | None:
    """Recognise money, percentages and dotted codes. Other digits are text for a reason, as `007` is."""
    examples = examples_of(present)
    if not _has_amounts(present):
        if INVALID in examples or not has_equal_codes(present) or not pc.any(pc.match_substring(present, ".")).as_py():
            return None
        if _ID_NAME.search(name) or _DOTTED_CODE_NAME.search(name) or 2 * distinct <= len(present):
            return Guess("category", "codes that differ in their final zeros")
    try:
        found = number_format(examples, None, "A `number` feature takes it once its decimal mark is given.")
    except NoNumberFormat as error:
        return Guess("out", f"it {error}")
    numbers = to_numpy(found.read(present)[0].drop_null())
    return _by_skew(numbers[np.isfinite(numbers)])


def _guess_printed_lists(values: pa.Array, present: pa.Array) -> Guess | None:
    if pc.match_substring_regex(present, LIST_START).false_count:
        return None
    lists: list[list[str | None]] = []
    for text in present.to_pylist():
        try:
            if (items := read_list(text, ",")) is None:
                return None
            lists.append(items)
        except MalformedList as error:
            return Guess("out", f"a list in it {error}") if "..." in text else None
    if not any(lists):
        return None
    numbers, lengths = vector_items(present)
    sizes, fractions = np.unique(lengths[lengths > 0]), pc.any(pc.match_substring(numbers, ".")).as_py()
    if fractions and len(sizes) == 1 and not read_floats(numbers).null_count:
        return _vector(int(sizes[0]), values.null_count > 0 or not lengths.all())
    return Guess("list", "lists in brackets", {"type": "category", "separator": ","})


def _guess_lists(values: pa.Array) -> Guess:
    (items, lengths), item = items_of(values), values.type.value_type
    sizes = np.unique(lengths[lengths > 0])
    if pa.types.is_floating(item) and len(sizes) == 1 and not items.null_count and np.isfinite(to_numpy(items)).all():
        return _vector(int(sizes[0]), not lengths.all())
    if pa.types.is_integer(item) or item == pa.string():
        why = "lists of values, kept in order; `encoding: multi_hot` would give a set"
        return Guess("list", why, {"type": "category"})
    return Guess("out", f"it holds {values.type}, which `type: copy` would keep as it is")


def _vector(size: int, gaps: bool) -> Guess:
    missing = {"missing": "zeros"} if gaps else {}
    return Guess("list", f"lists of {size} numbers", {"type": "vector", "size": size, **missing})


def _guess_text(values: pa.Array, present: pa.Array, distinct: int, unique: bool) -> Guess:
    def share(pattern: str) -> float:
        return pc.match_substring_regex(present, pattern).true_count / len(present)

    times = read_times(present, POSIX_EARLIEST_YEAR)
    if (np.maximum(times.day_first, times.month_first) != NO_TIME).all():
        if read_times(present).doubtful_century.any():
            return Guess("out", "its years may be in the 1900s or the 2000s: use `type: date` with `earliest_year`")
        fitting = [first for first in (True, False) if (times.reading(first) != NO_TIME).all()]
        if (times.day_first == times.month_first).all():
            return Guess("time" if times.timed.any() else "day", "dates")
        if len(fitting) == 1:
            return Guess("list", "dates as text", {"type": "date", "day_first": fitting[0]})
        return Guess("out", "its dates may be day first or month first: use `type: date` with `day_first`")
    if lists := _guess_printed_lists(values, present):
        return lists
    if share(r"^\s*[\[{]") == 1:
        return Guess("out", "it holds JSON, whose fields are taken one by one if it is an object")
    # A run of Chinese or Japanese has no spaces between its words.
    words = pc.mean(pc.count_substring_regex(present, r"\p{Han}|\p{Hiragana}|\p{Katakana}|[^\s\p{Han}]+")).as_py()
    for mark in "|;":
        if share(re.escape(mark)) > 0.2 and words < 8:
            return Guess("list", f"values separated by `{mark}`", {"type": "category", "separator": mark})
    if words >= 5 and 2 * distinct > len(present):
        return Guess("text", "free text")
    return Guess("out", "an id: nearly every value is different") if unique else Guess("category", "text")
