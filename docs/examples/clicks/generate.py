"""Write a synthetic click log with something to learn: python generate.py FOLDER [ROWS]"""

import sys
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq

FILE_ROWS = 1_000_000
DOMAINS = {"site": 2_000, "advert": 200_000, "device": 8}

folder, rows = Path(sys.argv[1]), int(sys.argv[2]) if sys.argv[2:] else 12_000_000
folder.mkdir(parents=True, exist_ok=True)
chance = np.random.default_rng(0)
appeal = {name: chance.normal(size=size) for name, size in DOMAINS.items()}
for first in range(0, rows, FILE_ROWS):
    count = min(FILE_ROWS, rows - first)
    codes = {name: (size ** chance.random(count)).astype(np.int64) for name, size in DOMAINS.items()}
    price, visits = np.exp(chance.normal(3, 1, count)).round(2), chance.poisson(3, count)
    odds = sum(appeal[name][own] for name, own in codes.items()) - np.log(price) / 2 + np.log1p(visits) - 1
    table = {name: pc.binary_join_element_wise(name, pa.array(own).cast("string"), "-") for name, own in codes.items()}
    table |= {"price": pa.array(price, mask=chance.random(count) < 0.05), "visits": visits}
    table["clicked"] = chance.random(count) < 1 / (1 + np.exp(-odds))
    pq.write_table(pa.table(table), folder / f"part-{first // FILE_ROWS:03}.parquet", row_group_size=250_000)
print(f"Wrote {rows:,} rows to {folder}.")
