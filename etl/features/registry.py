"""The feature types. A package adds its own through the entry point group `etl.features`."""

from etl.features.base import Feature
from etl.options import Registry

FEATURES: Registry[Feature] = Registry(
    "etl.features",
    {
        "number": "etl.features.number:Number",
        "category": "etl.features.category:Category",
        "label": "etl.features.label:Label",
        "target": "etl.features.number:Target",
        "bins": "etl.features.bins:Bins",
        "hash": "etl.features.hashed:Hash",
        "cross": "etl.features.cross:Cross",
        "date": "etl.features.date:Date",
        "vector": "etl.features.vector:Vector",
        "copy": "etl.features.copy:Copy",
        "text": "etl.features.text:Text",
        "chat": "etl.features.chat:Chat",
        "audio": "etl.features.audio:Audio",
        "walk": "etl.features.walk:Walk",
    },
)
