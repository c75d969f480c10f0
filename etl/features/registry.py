"""The feature types. A package adds its own through the entry point group `etl.features`."""

from etl.features.base import Feature, Traits
from etl.options import Registry

FEATURES: Registry[Feature] = Registry(
    "etl.features",
    {
        "number": "etl.features.numbers.number:Number",
        "category": "etl.features.categories.category:Category",
        "label": "etl.features.categories.label:Label",
        "target": "etl.features.numbers.number:Target",
        "target_mean": "etl.features.target_mean:TargetMean",
        "bins": "etl.features.numbers.bins:Bins",
        "hash": "etl.features.categories.hashed:Hash",
        "cross": "etl.features.categories.cross:Cross",
        "date": "etl.features.numbers.date:Date",
        "vector": "etl.features.numbers.vector:Vector",
        "copy": "etl.features.copy:Copy",
        "text": "etl.features.tokens.text:Text",
        "chat": "etl.features.tokens.chat:Chat",
        "preference": "etl.features.tokens.preference:Preference",
        "audio": "etl.features.audio.feature:Audio",
        "image": "etl.features.image.feature:Image",
        "walk": "etl.features.walk:Walk",
    },
)


def traits_of(type_name: str) -> Traits:
    """The traits of a feature type, or the defaults if its package is not installed."""
    return (FEATURES.get(type_name) or Feature).traits
