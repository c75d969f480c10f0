"""Draft a spec's features from a sample: for a graph, speech, a layout of text, or a table."""

from contextlib import suppress
from typing import Any

import pyarrow as pa
import pyarrow.compute as pc

from etl.errors import InputError, suggest
from etl.options import OptionError
from etl.scaffold.columns import Guess, guess_column, guess_model_target, guess_target
from etl.scaffold.draft import Draft, quoted
from etl.scaffold.image_lookups import draft_target_join, link_with_target
from etl.scaffold.images import draft_images, image_label, image_split
from etl.scaffold.joins import Joins, draft_joins
from etl.scaffold.layouts import Layout, find_layout
from etl.scaffold.model import Wanted
from etl.scaffold.sample import Sample, spread
from etl.scaffold.speech import audio_column, draft_speech, speaker_split
from etl.scaffold.speech_models import is_speech_model
from etl.scaffold.text import draft_text
from etl.scaffold.trial import filter_missing, record_trial, try_feature
from etl.scaffold.triples import draft_triples, triple_columns

_SPLIT_ROWS, _TEXT_ROWS = 100, 300
_FRACTIONS = {"train": 0.9, "validation": 0.1}
_GROUPS: dict[str, tuple[str, dict[str, Any], str]] = {
    "number": ("numbers", {"type": "number"}, "numbers. A missing one gets the mean, and all are standardised"),
    "count": ("counts", {"type": "number", "transform": "log1p"}, "numbers with a long tail, so their logarithm"),
    "category": ("categories", {"type": "category"}, "categories: text, booleans, and numbers named like codes"),
    "time": ("times", {"type": "date", "parts": ["month", "weekday", "hour"]}, "times, as sines and cosines"),
    "day": ("dates", {"type": "date", "parts": ["month", "weekday"]}, "dates, as sines and cosines"),
    "events": ("events", {"type": "number", "transform": "log1p"}, "counts of rows, so their logarithm"),
}


def draft_features(draft: Draft, sample: Sample, wanted: Wanted, joins: Joins | None = None) -> None:
    target = wanted.target
    if sample.format == "edges":
        if target is not None:
            raise InputError("--target names a column, and this looks like a graph's list of edges.")
        walks = {"length": 80, "per_node": 10, "p": 1, "q": 1, "directed": False}
        draft.source["walks"] = walks, "guess: the graph is undirected. The rest is node2vec's usual setting"
        sample.remarks.append("To test link prediction, give `source` a `holdout: {validation: 0.05, test: 0.1}`.")
        draft.add("walk", {"type": "walk"}, "two ids a line are a list of edges")
    else:
        columns = {name: sample.rows[name].combine_chunks() for name in sample.rows.column_names}
        draft.left_out |= sample.unreadable
        if target in sample.unreadable:
            raise InputError(sample.unreadable[target])
        if target is not None and target not in columns:
            raise InputError(f"--target: the source has no column `{target}`. {suggest(target, columns)}")
        _Drafter(draft, sample, columns, wanted).draft_all(target, joins)
    if joins:
        unused = (table.name for table in joins.used if table.name not in draft.tables)
        draft.tables_left_out |= dict.fromkeys(unused, "the task does not use it") | joins.left_out
    given = {key for options, _ in draft.features.values() for key in options}
    if (
        wanted.model
        and given.isdisjoint(("tokenizer", "processor"))
        and not (draft.task and is_speech_model(wanted.model))
    ):
        sample.remarks.append("--tokenizer is not used, since no column was taken for text.")
    if wanted.language and "language" not in given:
        sample.remarks.append("--language is not used, since only a multilingual Whisper, mBART and NLLB take it.")


class _Drafter:
    def __init__(self, draft: Draft, sample: Sample, columns: dict[str, pa.Array], wanted: Wanted) -> None:
        self._draft, self._sample, self._columns, self._wanted = draft, sample, columns, wanted
        # By kind of guess: the feature that has those columns.
        self._groups: dict[str, str] = {}

    def draft_all(self, target: str | None, joins: Joins | None) -> None:
        draft, rest = self._draft, {name: values for name, values in self._columns.items() if name != target}
        guesses, model = {name: guess_column(name, values) for name, values in rest.items()}, self._wanted.model
        # Hugging Face's models take their target under this name.
        label_name = None
        if audio := audio_column(rest, guesses):
            used = draft_speech(draft, self._sample, audio, self._columns, self._wanted)
            target = None if target in used else target
            label_name = "labels" if is_speech_model(model) else None
            self._leave_out(rest, used, "only the audio and its transcript are taken")
        elif used := draft_images(draft, self._sample, guesses, self._wanted):
            target = target or image_label(rest)
            others = {name: guess for name, guess in guesses.items() if name not in (*used, target)}
            if model and model.takes_images:
                label_name = "labels"
                self._leave_out(rest, [*used, str(target)], "the model does not take it")
            elif joins and joins.links:
                keys = link.key.ours if (link := link_with_target(joins, target)) else ()
                self._table(joins.source_guesses(others) | dict.fromkeys(keys, Guess("out", "it decides the target")))
                self._add_joined(draft_joins(draft, joins, target))
            else:
                self._table(others)
        elif target is None and not (joins and joins.links) and (triple := triple_columns(self._sample.rows.schema)):
            draft_triples(draft, self._sample, triple)
        elif layout := self._layout(guesses):
            used, target = draft_text(draft, self._sample, layout, self._wanted), layout.label
            label_name = "labels" if layout.kind in ("pair", "classes") else None
            objects = [name.rpartition(".")[0] for name in used]
            self._leave_out(rest, [*used, *objects, str(target)], "the task does not use it")
        elif joins and joins.links:
            self._table(joins.source_guesses(guesses))
            self._add_joined(draft_joins(draft, joins, target))
        else:
            self._table(guesses)
        can_stratify = target is not None and self._label(target, label_name)
        if not draft.features:
            name = next(iter(self._columns), None)
            if name is None:
                raise InputError(next(iter(self._sample.unreadable.values()), "The source has no columns."))
            draft.left_out.pop(name, None)
            why = "no column could be encoded, so this one is kept as it is"
            draft.add(name, {"type": "copy", "column": name}, why)
        self._split(target if can_stratify else None, joins, rest if audio else {})
        if link := link_with_target(joins, target):
            draft_target_join(draft, link, str(target))

    def _split(self, stratify: str | None, joins: Joins | None, speech_columns: dict[str, pa.Array]) -> None:
        draft, sample = self._draft, self._sample
        if len({file.split for file in sample.files}) == 1 and len(sample.rows) >= _SPLIT_ROWS:
            split = {"fractions": _FRACTIONS} | ({} if stratify is None else {"stratify": stratify})
            draft.keys["split"] = split, "guess: rows are independent. If not, split `by` a column, or by `time`"
            if "time" in draft.source and joins and joins.splits_by_time:
                by_time = {"time": draft.source["time"][0], "fractions": _FRACTIONS}
                draft.keys["split"] = by_time, "guess: the latest rows are held out, as the model will meet later ones"
            draft.keys |= speaker_split(speech_columns, _FRACTIONS)
        if any(options["type"] == "image" for options, _ in draft.features.values()):
            image_split(draft, sample)

    def _leave_out(self, columns: dict[str, pa.Array], used: list[str], why: str) -> None:
        roots = (name for name in columns if name not in used and name.partition(".")[0] in (name, ""))
        self._draft.left_out |= dict.fromkeys(roots, why)

    def _layout(self, guesses: dict[str, Guess]) -> Layout | None:
        target, model = self._wanted.target, self._wanted.model
        if self._sample.format == "text" and "text" in guesses and target is None:
            return Layout("documents", ("text",))
        return find_layout(self._columns, guesses, target, model)

    def _label(self, name: str, feature_name: str | None) -> bool:
        """Add the target's feature, and return whether the split can be stratified by that column."""
        values = self._columns[name]
        guess = guess_model_target(values) if feature_name else guess_target(values)
        if guess.kind in ("label", "target"):
            feature = self._draft.add(
                feature_name or guess.kind, {"type": guess.kind, "column": name, **guess.options}, guess.why
            )
            missing = pc.is_null(values, nan_is_null=True)
            filter_missing(self._draft, self._sample, name)
            if feature_name and (mark := _unlabelled(values)):
                why = f"{mark} marks the rows without a `{name}`"
                self._draft.add_filter(f"{quoted(name)} is null or {quoted(name)} != {mark}", why)
            self._try(feature, self._sample.rows.filter(pc.invert(missing)))
        else:
            self._draft.add(feature_name or "target", {"type": "copy", **guess.options, "column": name}, guess.why)
        return guess.kind == "label" and "binary" not in str(values.type) and len(pc.unique(values)) <= 1000

    def _table(self, guesses: dict[str, Guess]) -> None:
        draft, model = self._draft, self._wanted.model
        self._add_groups(guesses)
        for column, guess in guesses.items():
            values = self._columns[column]
            if guess.kind == "list":
                draft.add(column, guess.options | {"column": column}, guess.why)
            elif guess.kind == "text" and model is None:
                draft.left_out[column] = "free text. To take it, name your model's tokenizer with --tokenizer"
            elif guess.kind == "text" and model and not values.null_count and pc.min(pc.binary_length(values)).as_py():
                options: dict[str, Any] = {"type": "text", "column": column, "tokenizer": model.tokenizer}
                options |= {"max_length": 512, "too_long": "truncate"}
                draft.add(column, options, guess.why)
            elif guess.kind == "text":
                draft.left_out[column] = "free text with gaps. `type: text` takes it once `derive` has filled those"
            elif guess.kind == "out":
                draft.left_out[column] = f"{guess.why}. {self._sample.hints.get(column, '')}".strip(" .")
        for name, (options, _) in draft.features.items():
            rows = self._sample.rows
            if options["type"] == "image":
                continue
            self._try(name, rows.take(spread(range(len(rows)), _TEXT_ROWS)) if "tokenizer" in options else rows)
        self._sample.remarks += [
            f"Column `{column}`: {hint}" for column, hint in self._sample.hints.items() if column not in draft.left_out
        ]

    def _add_groups(self, guesses: dict[str, Guess]) -> None:
        for kind, (name, options, why) in _GROUPS.items():
            if not (columns := [column for column, guess in guesses.items() if guess.kind == kind]):
                continue
            if feature := self._groups.get(kind):
                self._draft.features[feature][0]["columns"] += columns
                self._draft.columns.pop(feature, None)
            else:
                large = kind == "category" and len(self._sample.rows) >= 10_000
                limits = {"min_count": 2, "max_size": 1_000_000} if large else {}
                self._groups[kind] = self._draft.add(name, {**options, "columns": columns, **limits}, why)

    def _add_joined(self, guesses: dict[str, Guess]) -> None:
        self._add_groups(guesses)
        for column, guess in guesses.items():
            if guess.kind == "list":
                self._draft.add(column, guess.options | {"column": column}, guess.why)

    def _try(self, feature: str, rows: pa.Table) -> None:
        # The build reports options that do not suit a column, with their line in the spec.
        with suppress(OptionError):
            trial = try_feature(self._draft.features[feature][0], rows, self._wanted.folder)
            record_trial(self._draft, self._sample, feature, trial)


def _unlabelled(values: pa.Array) -> str | None:
    """The rare -1 or `-` with which data sets such as SNLI mark a row that has no class, as an expression spells it."""
    counts = {pair["values"]: pair["counts"] for pair in pc.value_counts(values.drop_null()).to_pylist()}
    marks = {"-": "'-'"} | ({-1: "-1"} if counts.keys() == set(range(-1, max(2, len(counts) - 1))) else {})
    return next((text for mark, text in marks.items() if 0 < counts.get(mark, 0) < 0.05 * len(values)), None)
