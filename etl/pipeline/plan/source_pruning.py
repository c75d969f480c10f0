"""Decide which filters may skip files of the source: only those before which nothing needs the rows that they drop."""

from collections.abc import Mapping, Sequence

from etl.joins.options import SOURCE
from etl.pipeline.plan.bind import Binding
from etl.pipeline.plan.comparison import Comparison
from etl.pipeline.plan.pruning import filter_reasons, pruned
from etl.pipeline.plan.source_format import probed_sources
from etl.sources.base import Probe
from etl.sources.listing import SourceFile
from etl.storage.splits import Identity


def pruned_source(
    found: Comparison,
    binding: Binding,
    identities: Mapping[str, Identity],
    files: Sequence[SourceFile],
    probes: Sequence[Probe],
) -> list[Probe]:
    """The probes of the files of `source`, or of all `sources`, with those skipped that a filter rules out."""
    if found.steps or (binding.joins and SOURCE in binding.joins.tables):
        return list(probes)
    rules, curated = binding.transforms, binding.curation.columns

    def by_spec(own: Sequence[SourceFile], own_probes: Sequence[Probe], changed: set[str]) -> list[str | None]:
        # A row that the spec's filter drops can still be the copy that `dedup` keeps.
        return [None] * len(own) if found.spec.dedup else filter_reasons(rules, own, own_probes, {*changed, *curated})

    by_source = {} if found.spec.sources else {"": iter(by_spec(files, probes, set()))}
    for name, source in probed_sources(probes).items():
        offered = source.offered
        retyped = {field.name for field in rules.inputs if offered.get(field.name) != field.type}
        first = filter_reasons(source.transforms, source.files, source.probes)
        second = by_spec(source.files, source.probes, retyped | source.layout.made)
        by_source[name] = (own or later for own, later in zip(first, second, strict=True))
    # Equal rows are numbered within their chunk, and where a chunk ends depends on the files before it.
    numbered = {name for name, identity in identities.items() if identity.kind == "numbered"}
    return pruned(probes, [None if file.source in numbered else next(by_source[file.source]) for file in files])
