"""How many tokens a version holds, and of which tokenizer. The manifest's lengths tell, so no shard is read."""

from collections.abc import Sequence

from etl.masking import without_secrets
from etl.storage.manifest import Manifest, Shard
from etl.storage.records import Record


class TokenCount(Record):
    tokenizer: str | None
    """The tokenizer as the spec names it. None if the source held the token ids."""
    splits: dict[str, int]
    """The tokens in each split, without padding. Both rows of a pair count."""


def token_counts(manifest: Manifest, shards: Sequence[Shard]) -> dict[str, TokenCount]:
    counts = {}
    for column in manifest.columns:
        options = manifest.spec.get("features", {}).get(column.name, {})
        if column.layout != "ragged" or "tokenizer" not in options or options.get("tags"):
            continue
        splits = dict.fromkeys(manifest.splits, 0)
        for shard in shards:
            splits[shard.split] += sum(shard.lengths[name].total for name in (column.name, column.below) if name)
        tokenizer = options["tokenizer"] and without_secrets(options["tokenizer"])
        counts[column.name] = TokenCount(tokenizer=tokenizer, splits=splits)
    return counts
