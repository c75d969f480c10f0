"""Read a dataset on a disk with only pyarrow and json.

python read_with_pyarrow.py DATASET SPLIT
"""

import json
import sys
from pathlib import Path

import pyarrow as pa


def newest_manifest(root):
    for path in sorted(root.glob("manifests/*.json"), reverse=True):
        manifest = json.loads(path.read_text())
        if manifest["format"] > 2:
            raise ValueError(f"{path} has format {manifest['format']}, and this script reads 1 and 2")
        if manifest["complete"]:
            return manifest
    raise FileNotFoundError(f"{root} has no complete version")


def blocks(root, split):
    """The split's rows, as record batches in stored order."""
    # Go by the manifest and not by the folder, which also holds the shards of other versions.
    for segment in newest_manifest(root)["segments"]:
        listed = segment["shard_list"]
        for shard in json.loads((root / listed["path"]).read_text()) if listed else segment["shards"]:
            if shard["split"] == split:
                with pa.ipc.open_file(root / shard["path"]) as file:
                    for number in range(file.num_record_batches):
                        yield file.get_batch(number)


if __name__ == "__main__":
    print(sum(block.num_rows for block in blocks(Path(sys.argv[1]), sys.argv[2])), "rows")
