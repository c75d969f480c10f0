"""The source formats, and the kinds of source. A package adds a format through the entry point group `etl.sources`."""

from etl.options import Registry
from etl.sources.base import Format, SourceKind

# Detection tries them in this order.
FORMATS: Registry[Format] = Registry(
    "etl.sources",
    {
        "excel": "etl.sources.excel.format:Excel",
        "images_csv": "etl.sources.media.image_tables:DelimitedImages",
        "images_json": "etl.sources.media.image_tables:JsonImages",
        "images_parquet": "etl.sources.media.image_tables:ParquetImages",
        "parquet": "etl.sources.parquet.format:Parquet",
        "arrow": "etl.sources.arrow.format:Arrow",
        "sql": "etl.sources.copied.format:Sql",
        "frame": "etl.sources.copied.format:Frame",
        "edges": "etl.sources.edges.format:Edges",
        "kaldi": "etl.sources.media.kaldi:Kaldi",
        "librispeech": "etl.sources.media.corpora:LibriSpeech",
        "ljspeech": "etl.sources.media.corpora:LJSpeech",
        "common_voice": "etl.sources.media.corpora:CommonVoice",
        "lhotse": "etl.sources.media.lhotse:Lhotse",
        "subtitles": "etl.sources.media.subtitles:Subtitles",
        "clips": "etl.sources.media.clips:Clips",
        "images": "etl.sources.media.images:Images",
        "webdataset": "etl.sources.media.webdataset:WebDataset",
        "json": "etl.sources.lines.json:Json",
        "csv": "etl.sources.csv.format:Delimited",
        "text": "etl.sources.lines.text:PlainText",
        "delta": "etl.sources.lake.delta:Delta",
        "iceberg": "etl.sources.lake.iceberg:Iceberg",
    },
)

# The formats that find their data themselves. Any other reads the files that `path` lists.
SOURCES: Registry[SourceKind] = Registry(
    "etl.source_kinds",
    {
        "delta": "etl.sources.lake.delta:DeltaSource",
        "iceberg": "etl.sources.lake.iceberg:IcebergSource",
    },
)
