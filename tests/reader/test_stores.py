"""One contract for local disk, S3 and GCS."""

from etl.reader.batches import Batches
from etl.torch import Loader
from tests.reader.datasets import ids, make, numbered, sequences


def test_stored_order(store_root):
    make(store_root.store, numbered(50))
    assert ids(Batches(store_root.uri, batch_size=7, shuffle=False, storage_options=store_root.options)) == [*range(50)]
    make(store_root.store, sequences(range(50)), version=2, edges=[10, 30])
    assert sorted(ids(Loader(store_root.uri, max_tokens=100, storage_options=store_root.options))) == [*range(50)]
