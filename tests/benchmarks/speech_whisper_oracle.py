"""`speech_whisper_oracle.py CHAPTER BATCHES`: transcribe saved batches and the files that they came from."""

import json
import sys
from pathlib import Path

import numpy as np
import soundfile
import torch
from transformers import WhisperForConditionalGeneration, WhisperProcessor


def edits(wanted, heard):
    costs = list(range(len(heard) + 1))
    for i, word in enumerate(wanted, 1):
        before, costs = costs, [i]
        for j, other in enumerate(heard, 1):
            costs.append(min(before[j] + 1, costs[-1] + 1, before[j - 1] + (word != other)))
    return costs[-1]


def compare(chapter, folder):
    processor = WhisperProcessor.from_pretrained("openai/whisper-tiny")
    model = WhisperForConditionalGeneration.from_pretrained("openai/whisper-tiny")
    files = {path.stem: path for path in chapter.rglob("*.flac")}
    errors, words, difference, equal = {"files": 0, "batches": 0}, 0, 0.0, True
    for batch in map(np.load, sorted(folder.glob("batch-*.npz"))):
        waves = [soundfile.read(files.pop(key), dtype="float32")[0] for key in batch["id"]]
        ours = [row[:length] for row, length in zip(batch["audio"], batch["audio_length"], strict=True)]
        equal &= all(map(np.array_equal, waves, ours))
        theirs = processor(waves, sampling_rate=16_000, return_tensors="np").input_features
        difference = max(difference, float(np.abs(theirs - batch["input_features"]).max()))
        wanted = [processor.tokenizer.normalize(str(text)).split() for text in batch["text"]]
        words += sum(map(len, wanted))
        for name, features in (("files", theirs), ("batches", batch["input_features"])):
            tokens = model.generate(torch.from_numpy(features), language="en", task="transcribe")
            heard = [
                processor.tokenizer.normalize(text).split()
                for text in processor.batch_decode(tokens, skip_special_tokens=True)
            ]
            errors[name] += sum(map(edits, wanted, heard))
    assert not files, f"no batch has {list(files)}"
    rates = {name: count / words for name, count in errors.items()}
    return {"words": words, "word_error_rate": rates, "largest_difference": difference, "samples_equal": equal}


if __name__ == "__main__":
    print(json.dumps(compare(*map(Path, sys.argv[1:]))))
