"""For each extra, small specs that cannot be built without it."""

import io

import pillow_heif
import sentencepiece

from tests.audio.sounds import corpus, spec_of
from tests.images.pictures import picture, put
from tests.soak import workloads
from tests.sources.lakes import delete_by_vector, iceberg_table
from tests.sources.test_excel import workbook
from tests.sources.test_hub import REPO, parquet
from tests.tables import ROW, write
from tests.text.talks import write_tokenizer


def specs_by_extra(folder, web, hub):
    """Those under the empty name take the stages of the plain install. None has an `output`."""

    def of(*names):
        for name in names:
            (folder / name).mkdir()
        return [getattr(workloads, name)(folder / name, 0) for name in names]

    [delta], rows = of("delta"), workloads.rows_of(0)
    delete_by_vector(folder / "delta" / "table", [1, 5], "u")
    # By its address: a catalog needs packages that the extra leaves to its user.
    (iceberg := iceberg_table(folder / "lake", rows.schema)).append(rows)
    web.files["/rows.parquet"], web.abilities = parquet(range(9)), ("ranges", "etag")
    hub.repository().push({"data/rows.parquet": parquet(range(9))})
    pillow_heif.from_pillow(picture(0)).save(heif := io.BytesIO())
    put(folder / "heif" / "cat" / "0.heic", heif.getvalue())
    clips, _ = corpus(folder / "clips", [0.1, 0.2])
    return {
        "": of("joins", "dedup", "curation", "sources", "graph_holdout"),
        "text": _texts(folder),
        "audio": [spec_of(clips, "", {"storage": "flac"})],
        "image": of("images"),
        "heif": [{"source": str(folder / "heif"), "features": {"x": {"type": "image", "column": "image", "size": 8}}}],
        "http": [{"source": f"{web.address}/rows.parquet", "features": ROW}],
        "hub": [{"source": hub.block(REPO), "features": ROW}],
        "excel": [{"source": str(workbook(folder / "rows.xlsx", [["row"], [1], [2]])), "features": ROW}],
        "delta": [delta],
        "iceberg": [{"source": iceberg.location(), "features": workloads.TABLE}],
        "sql": of("sql", "sql_with_cursor"),
    }


def _texts(folder):
    texts, model = workloads.pages(0)["text"], io.BytesIO()
    sentencepiece.SentencePieceTrainer.train(
        sentence_iterator=iter(texts), model_writer=model, vocab_size=40, num_threads=1, minloglevel=2
    )
    put(folder / "tokenizer.model", model.getvalue())
    source = str(write(folder / "texts.parquet", {"text": texts}))
    return [
        {"source": source, "features": {"ids": {"type": "text", "column": "text", "tokenizer": str(tokenizer)}}}
        for tokenizer in (write_tokenizer(folder / "tokenizer"), folder / "tokenizer.model")
    ]
