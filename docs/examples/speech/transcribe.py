"""Transcribe clips of any format and rate, without the dataset: python transcribe.py CLIP..."""

import sys

import torch
from transformers import AutoTokenizer, WhisperForConditionalGeneration

import etl

fitted = etl.Preprocessor("models/whisper/fitted")
model = WhisperForConditionalGeneration.from_pretrained("models/whisper")
batch = fitted.transform([{"audio": path} for path in sys.argv[1:]], features=["input_features"])
tokens = model.generate(torch.from_numpy(batch["input_features"]), language="en")
texts = AutoTokenizer.from_pretrained("models/whisper").batch_decode(tokens, skip_special_tokens=True)
for path, text in zip(sys.argv[1:], texts, strict=True):
    print(path, text.strip(), sep="\t")
