"""The source formats. A package adds its own through the entry point group `etl.sources`."""

from etl.options import Registry
from etl.sources.base import Format

# Detection tries them in this order.
FORMATS: Registry[Format] = Registry(
    "etl.sources",
    {
        "parquet": "etl.sources.parquet:Parquet",
        "arrow": "etl.sources.arrow:Arrow",
        "edges": "etl.sources.edges:Edges",
        "kaldi": "etl.sources.kaldi:Kaldi",
        "librispeech": "etl.sources.corpora:LibriSpeech",
        "ljspeech": "etl.sources.corpora:LJSpeech",
        "common_voice": "etl.sources.corpora:CommonVoice",
        "clips": "etl.sources.clips:Clips",
        "webdataset": "etl.sources.webdataset:WebDataset",
        "json": "etl.sources.json:Json",
        "csv": "etl.sources.delimited:Delimited",
        "text": "etl.sources.plain_text:PlainText",
    },
)
