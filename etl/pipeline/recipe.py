"""The recipe: digests of the parts of a spec that decide what is stored. Defaults are left out, so that a release
which adds an option rebuilds nothing."""

from collections.abc import Mapping

from etl.features.base import Assets
from etl.pipeline.memos import digest
from etl.sources.base import Format
from etl.sources.registry import FORMATS
from etl.spec.model import Spec
from etl.storage.filesystems import without_secrets
from etl.storage.store import checksum

Recipe = dict[str, str]

SOURCE, SPLIT, SEED, RULES, FILTERS, BUCKET = "source", "split", "seed", "rules", "filters", "bucket"
_NAMES = {
    SOURCE: "the options of `source`",
    RULES: "`map`, `function` or `derive`",
    FILTERS: "`filter` or `downsample`",
}


def recipe_of(spec: Spec, source: Format, assets: Mapping[str, Assets], function: str | None) -> Recipe:
    """`function` is a digest of its code."""
    own = spec.model_dump(mode="json", exclude_defaults=True)
    features = {
        feature_part(name): [
            feature.model_dump(mode="json", exclude_defaults=True),
            {key: checksum(data) for key, data in assets.get(name, {}).items()},
        ]
        for name, feature in spec.features.items()
    }
    parts = {
        SOURCE: [format_name(source), source.model_dump(mode="json", exclude_defaults=True)],
        SPLIT: [own.get("split"), spec.seed if spec.split and spec.split.is_random else None],
        RULES: [spec.dumped_rules("map", "function", "derive"), function],
        FILTERS: spec.dumped_rules("filter", "downsample"),
        **{key: getattr(spec, key) for key in (SEED, "shard_size", "block_size")},
        **{key: own.get(key) for key in (BUCKET, "pack")},
        **features,
    }
    return {name: digest(part) for name, part in parts.items()}


def feature_part(name: str) -> str:
    return f"features/{name}"


def differences(before: Recipe, after: Recipe) -> list[str]:
    """The parts that differ, as a user knows them."""
    changed = [part for part in after | before if before.get(part) != after.get(part)]
    return [
        _NAMES.get(part) or f"feature `{part[9:]}`" if "/" in part or part in _NAMES else f"`{part}`"
        for part in changed
    ]


def format_name(source: Format) -> str:
    return next(name for name in FORMATS.names() if FORMATS.get(name) is type(source))


def resolved(spec: Spec, source: Format) -> dict[str, object]:
    """The spec with every default filled in, and without secrets."""
    paths = {split: [without_secrets(path) for path in listed] for split, listed in spec.source.path.items()}
    own = {"path": paths, "format": format_name(source), **source.model_dump(mode="json")}
    return spec.model_dump(mode="json") | {"source": own, "output": without_secrets(spec.output)}
