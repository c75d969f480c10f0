"""Runs beside transformers, in the language model's folder. It prints what it finds as JSON.

`watch SCRIPT ARGUMENTS` runs a script, and lists the rows that its model was trained on. `losses` has transformers and
TRL compute the two tuned models' validation losses from the raw rows.
"""

import json
import runpy
import sys
from pathlib import Path

import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

from etl.torch import Loader


def watch():
    rows = []

    def note(module, arguments):
        if isinstance(module, torch.nn.Embedding) and module.training and torch.is_grad_enabled():
            rows.extend(arguments[0].tolist())

    torch.nn.modules.module.register_module_forward_pre_hook(note)
    sys.argv = sys.argv[2:]
    runpy.run_path(sys.argv[0], run_name="__main__")
    return rows


def losses():
    from datasets import Dataset
    from trl import DPOConfig, DPOTrainer

    tokenizer, model = AutoTokenizer.from_pretrained("models/chat"), AutoModelForCausalLM.from_pretrained("models/chat")

    def held_out(name, messages_of):
        batches = Loader(f"datasets/{name}", "validation", batch_size=1000)
        stored = "".join(text for batch in batches for text in tokenizer.batch_decode(batch["input_ids"]))
        rows = map(json.loads, Path(f"raw/{name}.jsonl").read_text().splitlines())
        return [row for row in rows if tokenizer.apply_chat_template(messages_of(row), tokenize=False) in stored]

    terms = []
    for row in held_out("chats", lambda row: row["messages"]):
        whole = torch.tensor(tokenizer.apply_chat_template(row["messages"])["input_ids"])
        start = len(tokenizer.apply_chat_template(row["messages"][:1], add_generation_prompt=True)["input_ids"])
        logits = model(whole[None]).logits[0, start - 1 : -1]
        terms += torch.nn.functional.cross_entropy(logits, whole[start:], reduction="none").tolist()

    pairs = Dataset.from_list(held_out("preferences", lambda row: row["prompt"] + row["chosen"]))
    arguments = DPOConfig("oracle", use_cpu=True, bf16=False, per_device_eval_batch_size=len(pairs))
    trainer = DPOTrainer("models/final", model, arguments, train_dataset=pairs, eval_dataset=pairs)
    return {"chat": sum(terms) / len(terms), "final": trainer.evaluate()["eval_loss"]}


print("\n" + json.dumps({"watch": watch, "losses": losses}[sys.argv[1]]()))
