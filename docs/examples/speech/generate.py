"""Fine-tune Whisper on two corpora. Install `shard-etl[audio,text]` and `transformers[torch]`, copy this folder, and:

    python generate.py    # or put LibriSpeech and a language of Common Voice in raw/
    etl build speech.yaml
    python train.py
    python transcribe.py raw/common_voice/clips/0-0.mp3

The made-up speakers hum: each word is a note.
"""

import csv
from pathlib import Path

import numpy as np
import soundfile

NOTES = {"do": 262, "re": 294, "mi": 330, "fa": 349, "so": 392, "la": 440, "ti": 494}
SPEAKERS, CLIPS = 10, 4
chance = np.random.default_rng(0)


def hum(path, speaker, rate):
    """Write a clip, and return its words."""
    words = chance.choice(list(NOTES), chance.integers(2, 7))
    times = np.arange(0, 0.25 + speaker / 100, 1 / rate)
    notes = [0.3 * np.hanning(len(times)) * np.sin(2 * np.pi * NOTES[word] * times) for word in words]
    path.parent.mkdir(parents=True, exist_ok=True)
    soundfile.write(path, np.concatenate(notes), rate)
    return " ".join(words)


# LibriSpeech has a folder for each speaker and chapter, FLAC at 16 kHz, and transcripts in capitals.
for speaker in range(SPEAKERS):
    folder, names = Path(f"raw/librispeech/{speaker}/1"), [f"{speaker}-1-{clip:04}" for clip in range(CLIPS)]
    lines = [f"{name} {hum(folder / f'{name}.flac', speaker, 16_000).upper()}\n" for name in names]
    (folder / f"{speaker}-1.trans.txt").write_text("".join(lines))

# Common Voice has one table with votes, and MP3 at 48 kHz. One download broke off.
folder, rows = Path("raw/common_voice"), [["client_id", "path", "sentence", "up_votes", "down_votes", "locale"]]
for speaker in range(SPEAKERS):
    for clip in range(CLIPS):
        words = hum(folder / "clips" / f"{speaker}-{clip}.mp3", speaker, 48_000)
        rows.append([f"c{speaker:07x}", f"{speaker}-{clip}.mp3", f"{words.capitalize()}.", 2, 3 * (clip == 3), "en"])
(folder / "clips" / "9-0.mp3").write_bytes(b"")
with (folder / "validated.tsv").open("w", newline="") as file:
    csv.writer(file, delimiter="\t").writerows(rows)
