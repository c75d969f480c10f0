"""Join a table of images to the lookups beside it, such as the products that its photos show."""

from dataclasses import replace

import pyarrow as pa

from etl.scaffold.draft import Draft
from etl.scaffold.joins import Joins
from etl.scaffold.links import Link, matching_rows
from etl.scaffold.sample import Sample


def link_with_target(joins: Joins | None, target: str | None) -> Link | None:
    """The lookup that has the target, if the source itself lacks it."""
    if joins is None or target is None or target in joins.source.columns:
        return None
    lookups = (link for link in joins.links if link.key.distinct_share == 1 == len(link.key.ours) and not link.through)
    return next((link for link in lookups if target in link.table.sample.rows.column_names), None)


def with_target(sample: Sample, joins: Joins, target: str | None) -> Sample:
    """The sample, with the target's values if a lookup has them."""
    if target is None or not (link := link_with_target(joins, target)):
        return sample
    rows = matching_rows(joins.source, link)
    values = link.table.column(target).take(pa.array(rows, mask=rows < 0))
    return replace(sample, rows=sample.rows.append_column(target, values))


def draft_target_join(draft: Draft, link: Link, target: str) -> None:
    """Join the target. The images of one key share it, so they must share a split too."""
    name, [ours], [theirs] = link.table.name, link.key.ours, link.key.theirs
    draft.tables.setdefault(name, ({"path": link.table.paths, "format": link.table.sample.format}, ""))
    join = {"table": name, "key": ours if ours == theirs else {ours: theirs}, "columns": [target]}
    draft.join.append((join, f"`{name}` has the target"))
    if "fractions" in (split := draft.keys.get("split", ({}, ""))[0]):
        draft.keys["split"] = split | {"by": ours}, f"guess: the images of one row of `{name}` belong in one split"
