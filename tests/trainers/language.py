"""Conversations that a tiny model can learn, and that model. `python -m tests.trainers.language FOLDER` writes it."""

import json
import random
import sys
from pathlib import Path

import etl
from tests.text.talks import said, write_tokenizer

REPLIES = ["the shard is a shard", "a row is a row", "the end"]


def write_chats(folder, count, files=1):
    chance = random.Random(0)
    (folder / "raw").mkdir(parents=True)
    for file in range(files):
        chats = [
            {"id": n, "messages": said(f"{n} " + "a " * chance.randrange(8), chance.choice(REPLIES))}
            for n in range(file, count, files)
        ]
        (folder / "raw" / f"{file:02}.jsonl").write_text("".join(json.dumps(chat) + "\n" for chat in chats))


def chat_spec(folder, tokenizer, output=None, **keys):
    features = {"input_ids": {"type": "chat", "tokenizer": str(tokenizer)}}
    return {
        "source": {"path": str(folder / "raw")},
        "output": str(output or folder / "data"),
        "features": features,
    } | keys


def build_chats(folder, tokenizer, count, **keys):
    write_chats(folder, count)
    # Tests count on the splits' sizes, which a random split would not fix.
    part = {"part": "case when id % 5 = 0 or id = 1 then 'validation' else 'train' end"}
    split = {"column": "part", "values": {"train": ["train"], "validation": ["validation"]}}
    spec = chat_spec(folder, tokenizer, derive=part, split=split, **keys)
    etl.build(spec)
    return etl.Dataset(spec["output"])


def tiny_model(trainer, folder):
    write_tokenizer(folder)
    trainer.run("-m", "tests.trainers.language", folder)
    return folder


def logged(folder, key):
    """A Trainer's logged values."""
    state = json.loads((Path(folder) / "trainer_state.json").read_text())
    return [line[key] for line in state["log_history"] if key in line]


if __name__ == "__main__":
    import torch
    from transformers import LlamaConfig, LlamaForCausalLM, PreTrainedTokenizerFast

    PreTrainedTokenizerFast.from_pretrained(sys.argv[1]).save_pretrained(sys.argv[1])
    torch.manual_seed(0)
    sizes = {"hidden_size": 32, "intermediate_size": 64, "num_hidden_layers": 2, "num_attention_heads": 2}
    LlamaForCausalLM(LlamaConfig(vocab_size=266, pad_token_id=0, **sizes)).save_pretrained(sys.argv[1])
