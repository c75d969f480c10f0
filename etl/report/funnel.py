"""How many records each rule dropped from each source, with some of those, and the largest clusters of duplicates."""

from collections.abc import Mapping
from typing import Any

from etl.curation.options import Dedup
from etl.dataset import Dataset
from etl.report.rejections import source_folder
from etl.storage.dropped import Cluster, Example, first_examples
from etl.storage.manifest import Accounts, Manifest
from etl.storage.records import Record, get_record

_MAX_FILES = 64
_NO_MATCH = "no match in "


class Stage(Record):
    reason: str
    examples: list[Example]


class QuotedCluster(Cluster):
    text: str
    """The text of one of its duplicates, if the version has kept one."""


class Funnel(Record):
    sources: dict[str, Accounts]
    """A spec's one `source` has an empty name."""
    stages: list[Stage]
    """In the order in which the rules run."""
    clusters: list[QuotedCluster]


def funnel(data: Dataset) -> Funnel:
    manifest, folder = data.manifest, source_folder(data)
    sources = manifest.source_accounts or {"": manifest.accounts}
    # Each source's newest segment comes first, so that the examples are of them all.
    newest = {segment.source: segment for segment in manifest.segments}
    refs = dict.fromkeys(ref for segment in (*newest.values(), *manifest.segments[::-1]) for ref in segment.examples)
    lists = [get_record(data.store, ref, list[Example]) for ref in list(refs)[:_MAX_FILES]]
    found = [
        example.model_copy(update={key: getattr(example, key).removeprefix(folder) for key in ("place", "survivor")})
        for _, example in sorted(_numbered(lists), key=lambda pair: pair[0])
    ]
    plain = first_examples(example.model_copy(update={"of_cluster": False}) for example in found)
    stages = [
        Stage(reason=reason, examples=[example for example in plain if example.reason == reason])
        for reason in _in_order(manifest)
    ]
    quotes = {example.survivor: example.text for example in reversed(found) if example.text}
    clusters = [
        QuotedCluster(survivor=place, rows=cluster.rows, text=quotes.get(place, ""))
        for cluster in (manifest.duplicates.largest if manifest.duplicates else ())
        for place in [cluster.survivor.removeprefix(folder)]
    ]
    return Funnel(sources=sources, stages=stages, clusters=clusters)


def _numbered(lists: list[list[Example]]) -> list[tuple[int, Example]]:
    """Each example, with how many of its reason come before it in its list."""
    return [
        (sum(other.reason == example.reason for other in examples[:place]), example)
        for examples in lists
        for place, example in enumerate(examples)
    ]


def _in_order(manifest: Manifest) -> list[str]:
    """The reasons for dropping records, in the order in which their rules ran.

    A filter that needs no joined column runs before the joins. The count of records that reached a join tells which
    filters did.
    """
    accounts, starts = manifest.accounts, _reason_starts(manifest.spec)
    left, ordered = accounts.read, []

    def turn(reason: str) -> int:
        return next((turn for turn, start in enumerate(starts) if reason.startswith(start)), len(starts))

    def reached(reason: str) -> int:
        join = reason.removeprefix(_NO_MATCH)
        return accounts.matched.get(join, 0) + accounts.unmatched.get(join, 0)

    joins = sorted((reason for reason in accounts.filtered if reason.startswith(_NO_MATCH)), key=reached, reverse=True)
    later = []
    for reason in sorted((reason for reason in accounts.filtered if reason not in joins), key=turn):
        if not joins or left - accounts.filtered[reason] >= reached(joins[0]):
            ordered.append(reason)
            left -= accounts.filtered[reason]
        else:
            later.append(reason)
    return [*ordered, *joins, *later]


def _reason_starts(spec: Mapping[str, Any]) -> list[str]:
    def filters(rules: Mapping[str, Any]) -> list[str]:
        return [f"not {bracket}{text}" for text in rules.get("filter") or () for bracket in ("", "(")]

    own = [start for source in (spec.get("sources") or {}).values() for start in filters(source)]
    quality = [f"{name}: " for rule in (spec.get("quality") or {}).get("rules", ()) for name in rule]
    dedup = [Dedup.model_validate(rule).reason for rule in spec.get("dedup") or ()]
    return [*own, *quality, "decontaminate: ", *dedup, *filters(spec), "older than", "in the gap", "downsampled"]
