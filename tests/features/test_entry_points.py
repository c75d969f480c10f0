"""A feature type from another package goes through the whole pipeline with no change to it."""

import json
import os
import subprocess
import sys

import pytest

import etl
from tests.tables import ROW, rejected, spec_for, stored, write

PLUGIN = '''
import numpy as np, pyarrow.compute as pc
from etl.features.base import ColumnFeature
from etl.features.base import Encoder
from etl.features.base import Needs

class Words(ColumnFeature):
    """A row for each word, holding its length less the shortest in training."""

    def encoder(self, name, inputs, assets):
        return WordsEncoder(name, inputs)

class WordsEncoder(Encoder):
    needs = Needs(splits_records=True)

    def prepare(self, rows, ledger):
        ledger.reject(rows.column(0).is_null().to_numpy(False), "no text")
        return pc.split_pattern(rows.column(0), " ")

    def summarize(self, prepared):
        return {"least": np.array([pc.min(pc.utf8_length(prepared)).as_py() or 99])}

    def merge(self, first, second):
        return {"least": np.minimum(first["least"], second["least"])}

    def fit(self, summary):
        return {"least": int(summary["least"][0])}

    def finish(self, prepared, fitted):
        return {self.name: pc.subtract(pc.utf8_length(prepared), fitted.state["least"])}
'''


@pytest.mark.slow
def test_a_registered_type_that_splits_records(tmp_path):
    info = tmp_path / "site" / "words-1.dist-info"
    info.mkdir(parents=True)
    (info / "METADATA").write_text("Name: words\nVersion: 1\n")
    (info / "entry_points.txt").write_text("[etl.features]\nwords = words:Words\n")
    (tmp_path / "site" / "words.py").write_text(PLUGIN)
    write(tmp_path / "raw" / "a", {"row": [0, 1, 2], "text": ["to be sure", None, "never"]})
    (tmp_path / "spec.yaml").write_text(
        json.dumps(spec_for(tmp_path, ROW | {"w": {"type": "words", "column": "text"}}))
    )
    path = os.pathsep.join([str(tmp_path / "site"), os.environ.get("PYTHONPATH", "")])
    command = [sys.executable, "-m", "etl", "build", tmp_path / "spec.yaml", "--workers", "1"]
    done = subprocess.run(command, env=os.environ | {"PYTHONPATH": path}, capture_output=True, text=True)
    assert "2 kept records became 4 rows" in done.stdout, done.stderr

    # This process lacks the plug-in, which reading does not need.
    data = etl.Dataset(tmp_path / "out")
    assert sorted(zip(*stored(data).to_pydict().values(), strict=True)) == [(0, 0), (0, 0), (0, 2), (2, 3)]
    assert [(row["row"], row["reason"]) for row in rejected(data)] == [(1, "no text")]
    assert sorted(next(iter(data.batches(batch_size=4)))["w"]) == [0, 0, 2, 3]
    assert (data.features["w"].kind, data.features["row"].kind) == ("input", "copy")
    assert list(next(iter(data.frames(rows=4))).columns) == ["row", "w"]
    report = etl.write_report(data.uri, tmp_path / "report.html")
    assert (report.distributions[1].histogram.spreads["train"].max, "not installed" in report.lacks[0]) == (3, True)
