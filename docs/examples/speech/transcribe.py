"""Transcribe clips of any format and rate, without the dataset: python transcribe.py CLIP..."""

import sys

import torch
from transformers import WhisperForConditionalGeneration

import etl

fitted = etl.Preprocessor("models/whisper/fitted")
model = WhisperForConditionalGeneration.from_pretrained("models/whisper")
batch = fitted.transform([{"audio": path} for path in sys.argv[1:]], features=["input_features"])
tokens = model.generate(torch.from_numpy(batch["input_features"]), language="en", max_new_tokens=20)
for path, own in zip(sys.argv[1:], tokens, strict=True):
    print(path, fitted.decode("labels", own), sep="\t")
