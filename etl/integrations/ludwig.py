"""Ludwig's `train_online` on `Dataset.frames`. Alone, it would fit vocabularies and scales to the first frame."""

from collections.abc import Sequence
from typing import Any

from etl.dataset import Dataset
from etl.errors import InputError, listed
from etl.frames import Framer
from etl.integrations.table import Entry, Table, cardinalities_of, names_of, tabular_entries
from etl.serving.preprocessor import Preprocessor

__all__ = ["features", "metadata", "predict"]


def features(
    data: Preprocessor, *, inputs: Sequence[str] | None = None, targets: Sequence[str] | None = None
) -> dict[str, list[dict[str, Any]]]:
    """`input_features` and `output_features` of a Ludwig config, with its own scaling turned off."""
    table = Table.of(data, inputs, targets)
    return {
        "input_features": _described(table.continuous + table.categorical),
        "output_features": _described(table.targets),
    }


def metadata(model: Any, data: Dataset) -> dict[str, Any]:
    """The `training_set_metadata` for a LudwigModel's `train_online`, with which Ludwig's ids are the dataset's."""
    described = model.config["input_features"] + model.config["output_features"]
    ids = [entry for entry in _entries(data, described) if entry.cardinalities]
    sizes = dict(zip(map(_sanitized, names_of(ids)), cardinalities_of(ids), strict=True))
    found = {}
    for feature in described:
        name, column, preprocessing = feature["name"], feature["column"], feature["preprocessing"]
        kind = "category" if column in sizes else "number"
        if feature["type"] != kind:
            raise InputError(f"Ludwig's feature `{name}` has the type {feature['type']}, and must be a {kind}.")
        if kind == "number" and preprocessing.get("normalization"):
            raise InputError(
                f"Ludwig would scale `{name}` again, by its first frame. Set its `preprocessing.normalization` to null."
            )
        found[name] = {"preprocessing": preprocessing} | (_numbered(sizes[column]) if kind == "category" else {})
    return found


def predict(model: Any, fitted: Preprocessor, rows: Any) -> dict[str, list[Any]]:
    """Predictions for raw rows, as raw values, by the frame's names of the targets."""
    config = model.config
    inputs = _entries(fitted, config["input_features"])
    frame = Framer(fitted.features)(fitted.transform(rows, features=list({entry.feature: 0 for entry in inputs})))
    predicted, _ = model.predict(frame, skip_save_unprocessed_output=True, skip_save_predictions=True)
    found = {}
    for entry in _entries(fitted, config["output_features"]):
        for name, source in zip(entry.names, fitted.features[entry.feature].columns, strict=True):
            if (key := f"{_sanitized(name)}_predictions") in predicted:
                values = predicted[key].to_numpy().astype(int if entry.cardinalities else float)
                decoded = fitted.decode(entry.feature, values, None if entry.cardinalities else source)
                found[name] = decoded if entry.cardinalities else decoded.tolist()
    return found


def _described(entries: Sequence[Entry]) -> list[dict[str, Any]]:
    return [
        {"name": name, "type": "category"}
        if entry.cardinalities
        else {"name": name, "type": "number", "preprocessing": {"normalization": None}}
        for entry in entries
        for name in entry.names
    ]


def _entries(data: Preprocessor, described: Sequence[Any]) -> list[Entry]:
    """The batch entries that a config's features read."""
    wanted = {feature["column"] for feature in described}
    entries = [entry for entry in tabular_entries(data) if wanted & set(map(_sanitized, entry.names))]
    if unknown := sorted(wanted - set(map(_sanitized, names_of(entries)))):
        raise InputError(f"{data.store}: Ludwig's config reads {listed(unknown)}, which are not numbers or ids here.")
    return entries


def _sanitized(name: str) -> str:
    """Ludwig renames columns with dots, brackets and the like."""
    from ludwig.utils.data_utils import get_sanitized_feature_name

    return str(get_sanitized_feature_name(name))


def _numbered(size: int) -> dict[str, Any]:
    """A vocabulary whose words are the ids. Ludwig would strip values as text, and so could merge two of ours."""
    words = [str(number) for number in range(size)]
    return {
        "idx2str": words,
        "str2idx": {word: number for number, word in enumerate(words)},
        "str2freq": dict.fromkeys(words, 1),
        "vocab_size": size,
    }
