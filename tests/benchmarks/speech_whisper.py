"""whisper-tiny on a LibriSpeech chapter, from our batches and from the files. It needs ETL_TEST_DATA.

Our side saves its batches. Whisper's runs in an environment of its own, as `speech_whisper_oracle.py`.
"""

import json
import os
import shutil
import subprocess
import sys
from pathlib import Path

import numpy as np

import etl
from tests.benchmarks.measure import WORK
from tests.benchmarks.results import verdict
from tests.benchmarks.speech import speech_python

TOLERANCE = 1e-4


def main():
    if not os.environ.get("ETL_TEST_DATA"):
        sys.exit("Set ETL_TEST_DATA to a folder that has a LibriSpeech chapter under audio/speech/librispeech/.")
    chapter, work = Path(os.environ["ETL_TEST_DATA"]) / "audio/speech/librispeech", WORK / "whisper"
    shutil.rmtree(work, ignore_errors=True)
    features = {
        "audio": {"type": "audio", "column": "audio"},
        "input_features": {"type": "audio", "column": "audio", "log_mel": "whisper"},
        "id": {"type": "copy", "column": "id"},
        "text": {"type": "copy", "column": "text"},
    }
    bucket = {"feature": "audio", "count": 3}
    etl.build({"source": str(chapter), "output": str(work / "shards"), "features": features, "bucket": bucket})
    for batch in etl.Dataset(work / "shards").batches(batch_size=8):
        np.savez(work / f"batch-{batch.step}.npz", **batch)
    oracle = [speech_python(), Path(__file__).with_name("speech_whisper_oracle.py"), chapter, work]
    found = json.loads(subprocess.run(oracle, check=True, stdout=subprocess.PIPE).stdout)
    print(json.dumps(found, indent=2))
    rates = found["word_error_rate"]
    return all(
        [
            verdict("our samples equal the files'", found["samples_equal"]),
            verdict(f"our features are within {TOLERANCE} of the extractor's", found["largest_difference"] < TOLERANCE),
            verdict("the word error rate is the same", rates["files"] == rates["batches"]),
        ]
    )


if __name__ == "__main__":
    sys.exit(not main())
