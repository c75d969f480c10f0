"""Reading an axolotl config as `Shards`. Nothing here imports axolotl."""

from collections.abc import Mapping
from typing import Any, Literal

from pydantic import BaseModel, ConfigDict, PositiveInt

from etl.errors import InputError
from etl.integrations.shards import Shards, column_giving, longest_row
from etl.reader.fetch import Fetch

_IN_THE_SPEC = "The build does that: "
# Keys that would do nothing, or harm, once axolotl no longer prepares the rows.
_REFUSED = {
    "sample_packing": _IN_THE_SPEC + "use `pack` in the spec.",
    "group_by_length": _IN_THE_SPEC + "use `bucket` in the spec.",
    "train_on_inputs": _IN_THE_SPEC + "use `roles_to_train` in the spec.",
    "dataset_exact_deduplication": "It needs all rows in memory. Remove duplicates before the build.",
    "val_set_size": _IN_THE_SPEC + "use `split` in the spec, and name the split in `test_datasets`.",
    "pretraining_dataset": "Name the dataset in `datasets`, which streams.",
    **dict.fromkeys(
        ("curriculum_sampling", "batch_flattening", "fix_untrained_tokens", "do_causal_lm_eval", "generate_samples"),
        "It needs a dataset or a collator of axolotl's own.",
    ),
    **dict.fromkeys(
        ("rl", "reward_model", "process_reward_model", "processor_type", "trainer_cls"),
        "The plugin trains causal language models with axolotl's usual trainer.",
    ),
}
_PARALLEL = ("tensor_parallel_size", "context_parallel_size")
_DATASET_OPTIONS = ("type", "data_files", "name", "shards", "revision")


class Reading(BaseModel):
    """The key `shard_etl`. Credentials have no place here, as axolotl prints its config and puts it in model cards."""

    model_config = ConfigDict(extra="forbid")

    version: PositiveInt | None = None
    follow: bool = False
    max_tokens: PositiveInt | None = None
    weights: dict[str, float] | Literal[False] | None = None
    temperature: float | None = None
    epoch_rows: PositiveInt | None = None
    cache_dir: str | None = None
    cache_bytes: PositiveInt | None = None


class ShardsArguments(BaseModel):
    """What the plugin adds to axolotl's config."""

    shard_etl: Reading | None = None


def check(config: Mapping[str, Any]) -> None:
    """Refuse, all at once, what the user wrote and the plugin would ignore."""
    problems = [f"`{key}`: {remedy}" for key, remedy in _REFUSED.items() if config.get(key)]
    problems += [f"`{key}`: The plugin gives each rank other rows." for key in _PARALLEL if (config.get(key) or 1) > 1]
    for key in ("datasets", "test_datasets"):
        entries = config.get(key) or []
        if len(entries) > 1:
            problems.append(f"`{key}`: Give one. A spec's `sources` mixes several.")
        for option in (option for entry in entries for option in _DATASET_OPTIONS if entry.get(option)):
            problems.append(f"`{key}`: Leave `{option}` out. A built dataset needs only `path` and `split`.")
    if not config.get("datasets"):
        problems.append("`datasets`: Give the built dataset's path or URI as the `path` of one entry.")
    if (config.get("shard_etl") or {}).get("follow") and not config.get("max_steps"):
        problems.append("`shard_etl.follow`: Set `max_steps`, as the length of a running build is not known.")
    if problems:
        raise InputError("\n  ".join(["The shard-etl plugin cannot follow this axolotl config.", *problems]))


def shards_of(config: Mapping[str, Any]) -> tuple[Shards, Shards | None]:
    """The rows to train on, and those to evaluate on."""
    reading = Reading.model_validate(dict(config.get("shard_etl") or {}))
    shared: dict[str, Any] = {
        "max_tokens": reading.max_tokens,
        "pad_to_multiple_of": config.get("sequence_len" if config.get("pad_to_sequence_len") else "pad_to_multiple_of"),
        "fetch": Fetch(**reading.model_dump(include={"cache_dir", "cache_bytes"}, exclude_none=True)),
    }
    (entry,), tests = config["datasets"], config.get("test_datasets")
    training = reading.model_dump(include={"version", "follow", "weights", "temperature", "epoch_rows"})
    train = Shards(entry["path"], entry.get("split") or "train", **training, **shared)
    if not tests:
        return train, None
    if (same := tests[0]["path"] == entry["path"]) and reading.follow:
        raise InputError("`test_datasets` names the dataset that is still being built. Evaluate on a finished one.")
    version = reading.version if same else None
    return train, Shards(tests[0]["path"], tests[0].get("split") or "validation", version=version, **shared)


def check_rows(shards: Shards, version: int, sequence_len: int) -> None:
    """Refuse a dataset without tokens, or with rows that axolotl would have dropped or cut."""
    data = shards.dataset(version)
    if (column := column_giving(data, "input_ids")) is None:
        raise InputError(f"{shards} has no feature `input_ids`. Give that name to the spec's `text` or `chat` feature.")
    if (longest := longest_row(data, shards.split, column)) > sequence_len:
        raise InputError(
            f"{shards} has a row of {longest:,} tokens, and `sequence_len` is {sequence_len:,}. "
            "Raise that, or lower `max_length` or the pack's `length` in the spec."
        )
