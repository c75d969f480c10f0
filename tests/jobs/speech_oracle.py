"""Runs beside transformers, in the speech example's folder.

`new` saves a tiny Whisper. `loss CLIPS` prints the tuned model's loss on these clips and transcripts, given as JSON,
through its own processor and the usual collator.
"""

import json
import sys

import soundfile
import soxr
from transformers import GenerationConfig, WhisperConfig, WhisperForConditionalGeneration, WhisperProcessor, set_seed

MODEL = "openai/whisper-tiny"
processor = WhisperProcessor.from_pretrained(MODEL, language="en", task="transcribe")

if sys.argv[1] == "new":
    set_seed(0)
    sizes = {"layers": 1, "attention_heads": 1, "ffn_dim": 32}
    sizes = {f"{part}_{name}": size for part in ("encoder", "decoder") for name, size in sizes.items()}
    model = WhisperForConditionalGeneration(WhisperConfig.from_pretrained(MODEL, d_model=16, **sizes))
    model.generation_config = GenerationConfig.from_pretrained(MODEL)
    model.save_pretrained("tiny")
    processor.save_pretrained("tiny")
else:
    clips = json.loads(sys.argv[2])
    waves = [soxr.resample(*soundfile.read(path, dtype="float32"), 16_000) for path in clips]
    batch = processor.feature_extractor(waves, sampling_rate=16_000, return_tensors="pt")
    texts = processor.tokenizer(list(clips.values()), padding=True, return_attention_mask=True, return_tensors="pt")
    labels = texts["input_ids"].masked_fill(texts["attention_mask"] == 0, -100)[:, 1:]
    print(WhisperForConditionalGeneration.from_pretrained("models/whisper")(**batch, labels=labels).loss.item())
