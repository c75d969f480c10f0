"""Read an export's blend with megatron-core, and print each split's weights and documents as JSON."""

import json
import sys
from pathlib import Path

from megatron.core.datasets.indexed_dataset import IndexedDataset
from megatron.core.datasets.utils import get_blend_from_list


def documents(prefix, mmap):
    data = IndexedDataset(prefix, mmap=mmap)
    assert data.document_indices.tolist() == list(range(len(data) + 1))
    return [data[number].tolist() for number in range(len(data))]


def split_of(blend):
    prefixes, weights = get_blend_from_list(blend)
    found = [documents(prefix, True) for prefix in prefixes]
    assert found == [documents(prefix, False) for prefix in prefixes]
    return {"weights": weights, "documents": found}


if __name__ == "__main__":
    blends = [json.loads(Path(folder, "blend.json").read_text()) for folder in sys.argv[1:]]
    print(json.dumps([{split: split_of(blend) for split, blend in own.items() if blend} for own in blends]))
