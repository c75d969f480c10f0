"""Check `quality`, `decontaminate` and `dedup` against the columns that they name."""

from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass

import pyarrow as pa

from etl.curation.curation import Curation, Step
from etl.curation.decontaminate import DecontaminateStep
from etl.curation.ngrams import Lengths
from etl.curation.options import Dedup
from etl.curation.quality.step import QualityStep
from etl.curation.words import holds_text
from etl.errors import suggest
from etl.features.base import existing_column, matching
from etl.joins.options import SOURCE
from etl.options import OptionError
from etl.pipeline.dedup.rules import DedupRule, RowOrder
from etl.sources.pandas_index import row_numbers
from etl.spec.model import Spec
from etl.spec.problems import Problems


@dataclass(frozen=True)
class CuratedColumns:
    """The columns as curation sees them: the source's, and those that the rules make."""

    names: Sequence[str]
    joined: Collection[str]
    """The columns that joins add, and those that the rules make of them."""
    select: Callable[[Sequence[str]], pa.Schema]
    quotable: Collection[str]
    """The columns whose text a feature stores anyway. Examples of dropped rows must show no other."""
    files: Mapping[str, Sequence[str]]
    """By feature that loads files: their column, and then any that choose a part of one."""

    def field(self, key: str, name: str) -> pa.Field:
        if existing_column(key, name, self.names) in self.joined:
            raise OptionError(key, f"`{name}` comes from a join, which runs later. Name one of the source's own.")
        return self.select([name]).field(0)

    def text(self, key: str, name: str) -> pa.Field:
        if not holds_text((field := self.field(key, name)).type):
            raise OptionError(key, f"column `{name}` holds {field.type}, not text.")
        return field

    def matching(self, key: str, pattern: str, unmatched: Collection[str]) -> list[str]:
        own = [name for name in self.names if name not in self.joined and name not in unmatched]
        return [pattern] if pattern in self.names else matching(pattern, own) or [existing_column(key, pattern, own)]


def bind_curation(spec: Spec, columns: CuratedColumns, problems: Problems) -> tuple[Curation, tuple[DedupRule, ...]]:
    """Bind the steps of curation and the rules of `dedup`. Errors are added to `problems`."""
    steps: list[Step] = []
    texts: list[str] = []
    rules: list[DedupRule] = []
    if quality := spec.quality:
        with noted(problems, "quality"):
            if (kind := columns.field("column", quality.column).type) not in (pa.string(), pa.null()):
                raise OptionError("column", f"column `{quality.column}` holds {kind}, not text.")
            for name in (name for name in quality.sources or () if name not in spec.sources):
                raise OptionError("sources", f"`sources` has no entry `{name}`. {suggest(name, spec.sources)}")
            steps.append(QualityStep(quality))
            texts.append(quality.column)
    if search := spec.decontaminate:
        with noted(problems, "decontaminate"):
            texts += [columns.text("columns" if search.columns else "column", name).name for name in search.searched]
            steps.append(DecontaminateStep(search.searched, Lengths(search.ngram, min(search.min_words, search.ngram))))
    numbering = row_numbers(columns.names, lambda name: columns.select([name]).field(0).type) if spec.dedup else []
    for number, options in enumerate(spec.dedup):
        with noted(problems, "dedup", number):
            rules.append(_dedup_rule(options, columns, [SOURCE, *numbering] if spec.sources else numbering))
    steps += [rule.order for rule in rules if rule.order]
    texts += [name for rule in rules if rule.options.near for name in rule.columns]
    read = [*texts, *(name for rule in rules for name in rule.inputs)]
    if rules and spec.retain and (time := spec.time_column or "") in columns.names:
        read.append(time)
    quoted = (name for name in read if name in columns.quotable and holds_text(columns.select([name]).field(0).type))
    text, compared = next(quoted, None), {name for rule in rules if not rule.options.near for name in rule.columns}
    read += [SOURCE] if quality and quality.sources and spec.sources else []
    files = {feature: tuple(names) for feature, names in columns.files.items() if names[0] in compared}
    with noted(problems, "dedup"):
        read += [columns.field("columns", name).name for names in files.values() for name in names]
    return Curation(tuple(dict.fromkeys(read)), tuple(steps), text, tuple(files.items())), tuple(rules)


def _dedup_rule(options: Dedup, columns: CuratedColumns, unmatched: Collection[str]) -> DedupRule:
    """Bind one rule. Its patterns leave out the columns `unmatched`, which tell where a row is from."""
    names = sorted({name for pattern in options.patterns for name in columns.matching(options.key, pattern, unmatched)})
    for name in names:
        (columns.text if options.near else columns.field)(options.key, name)
    return DedupRule(options, tuple(names), RowOrder(columns.field("order", options.order)) if options.order else None)


@contextmanager
def noted(problems: Problems, *path: str | int) -> Iterator[None]:
    try:
        yield
    except OptionError as error:
        problems.add((*path, error.key), f"`{path[0]}`: {error.message}")
