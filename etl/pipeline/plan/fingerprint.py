"""Fingerprints of the parts of a spec that decide what is stored. The manifest keeps them as `recipe`.

Defaults are left out, so that a release which adds an option rebuilds nothing. So are secrets, so that a new password
rebuilds nothing either.
"""

from collections.abc import Mapping
from typing import Any

from etl.curation import minhash
from etl.curation.quality import options as quality
from etl.features.base import Assets
from etl.options import given_options
from etl.pipeline.checkpoints import digest
from etl.sources.base import Format
from etl.sources.selection import name_of_format
from etl.sources.units import RuledFormat
from etl.spec.model import Source, Spec
from etl.storage.credentials import masked_options, masked_spec
from etl.storage.store import checksum

Fingerprints = dict[str, str]

SOURCE, SPLIT, SEED, RULES, FILTERS, BUCKET = "source", "split", "seed", "rules", "filters", "bucket"
FUNCTION_INPUTS, JOINS = "function inputs", "joins"
TIME, DEDUP = "time", "dedup"
QUALITY, DECONTAMINATE, BENCHMARKS = "quality", "decontaminate", "benchmarks"
_NAMES = {
    BENCHMARKS: "the files that `decontaminate` reads",
    TIME: "`retain` or the `time` of `source`",
    FUNCTION_INPUTS: "the files, modules or values that `function` uses",
    JOINS: "`tables`, `join` or `aggregate`",
    SOURCE: "the options of `source`",
    RULES: "`map`, `function` or `derive`",
    FILTERS: "`filter` or `downsample`",
}


def spec_fingerprints(spec: Spec, source: Format, assets: Mapping[str, Assets], function: str | None) -> Fingerprints:
    """`function` is a digest of the code of the spec's `function`."""
    given, rules = given_options(spec), spec.dumped_rules("map", "function", "derive")
    # What the function's `files` hold is a part of its own, FUNCTION_INPUTS, so that a change in it keeps the ids.
    rules.get("function", {}).pop("files", None)
    features = {
        feature_part(name): [masked_options(given_options(feature)), _checksums(assets.get(name, {}))]
        for name, feature in spec.features.items()
    }
    parts = {
        # Each of `sources` has a digest of its own, which its files carry.
        SOURCE: "sources" if spec.sources else [name_of_format(source), masked_options(given_options(source))],
        SPLIT: [given.get("split"), spec.seed if spec.split and spec.split.is_random else None],
        RULES: [rules, function],
        FILTERS: spec.dumped_rules("filter", "downsample"),
        **{key: getattr(spec, key) for key in (SEED, "shard_size", "block_size")},
        **{key: given.get(key) for key in (BUCKET, "pack")},
        **({TIME: [spec.source.time, spec.retain]} if spec.source.time or spec.retain else {}),
        **({QUALITY: [given[QUALITY], quality.VERSION]} if spec.quality else {}),
        **({DEDUP: [given[DEDUP], minhash.VERSION]} if spec.dedup else {}),
        **features,
    }
    return {name: digest(part) for name, part in parts.items()}


def unmasked_fingerprints(
    stored: Mapping[str, Any], spec: Spec, source: Format, assets: Mapping[str, Assets], function: str | None
) -> Fingerprints:
    """The digests that release 0.2.0 made of this spec, if only its secrets differ from those in the `stored` one.

    That release digested secrets too. Where a manifest has one of these digests, the part has not changed.
    """

    def with_stored_secrets(options: dict[str, Any], earlier: Mapping[str, Any]) -> dict[str, Any]:
        now, before = masked_options(options), masked_options(earlier)
        return options | {key: earlier[key] for key in now if key in before and now[key] == before[key]}

    parts: dict[str, Any] = {
        feature_part(name): [
            with_stored_secrets(given_options(feature), stored.get("features", {}).get(name, {})),
            _checksums(assets.get(name, {})),
        ]
        for name, feature in spec.features.items()
    }
    if not spec.sources:
        parts[SOURCE] = [name_of_format(source), with_stored_secrets(given_options(source), stored.get("source", {}))]
    rules = spec.dumped_rules("map", "function", "derive")
    if "function" in rules and stored.get("function"):
        rules["function"] = with_stored_secrets(rules["function"], stored["function"])
        parts[RULES] = [rules, function]
    return {name: digest(part) for name, part in parts.items()}


def feature_part(name: str) -> str:
    return f"features/{name}"


def differences(before: Fingerprints, after: Fingerprints) -> list[str]:
    """The names, for a message, of the spec's parts that differ."""
    changed = [part for part in after | before if before.get(part) != after.get(part)]
    return [
        _NAMES.get(part) or f"feature `{part[9:]}`" if "/" in part or part in _NAMES else f"`{part}`"
        for part in changed
    ]


def resolved(spec: Spec, source: Format) -> dict[str, Any]:
    """The spec with every default filled in, and without secrets."""
    content = spec.model_dump(mode="json", exclude={"source", "sources"})
    if not isinstance(source, RuledFormat):
        return masked_spec({"source": _resolved_block(spec.source, source), **content})
    blocks = {
        name: _resolved_block(entry, source.format_of(name)) | entry.dumped_rules() | {"weight": entry.weight}
        for name, entry in spec.sources.items()
    }
    return masked_spec({"sources": blocks, **content})


def _resolved_block(block: Source, source: Format) -> dict[str, Any]:
    options: dict[str, Any] = {"path": block.path} if block.path else {}
    options |= {"format": name_of_format(source), **source.model_dump(mode="json")}
    options |= {key: value for key, value in (block.model_extra or {}).items() if key in ("sql", "cursor")}
    return options | ({"time": block.time} if block.time else {})


def blocks_of(spec: Mapping[str, Any]) -> dict[str, dict[str, Any]]:
    """The sources of a resolved spec, by name. A spec's one `source` has the empty name."""
    return spec.get("sources") or {"": spec.get("source", {})}


def _checksums(assets: Assets) -> dict[str, str]:
    return {key: checksum(data) for key, data in assets.items()}
