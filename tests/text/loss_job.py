"""The reference pipelines of test_losses.py. In the environment of transformers: python -m tests.text.loss_job FOLDER.

Each takes a model's name and raw rows. It gives a tiny random model, the batch that the model's own processor and
collator make of the rows, and the function that turns a batch into a loss.
"""

import copy
import json
import sys
from contextlib import chdir
from functools import cache
from pathlib import Path

import soundfile
import torch
import transformers as hf
import trl
from datasets import Dataset, disable_progress_bars
from transformers.models.whisper.tokenization_whisper import TO_LANGUAGE_CODE

from etl.integrations.trainer.trl_batches import kto_inputs
from etl.torch import Loader
from tests.reader.model_job import flash_on_cpu
from tests.text.loss_cases import CASES, TRANSLATION, TRANSLATORS

# Weights large enough that every token of a row moves the loss.
SIZES = {"hidden_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2, "initializer_range": 0.3}
HALVES = {"d_model": 16, "init_std": 0.3} | {
    f"{half}_{key}": size
    for half in ("encoder", "decoder")
    for key, size in {"layers": 1, "attention_heads": 2, "ffn_dim": 16}.items()
}
CONFIGS = {
    "gpt2": SIZES,
    "llama": SIZES | {"intermediate_size": 16, "num_key_value_heads": 2, "head_dim": 8},
    "bert": SIZES | {"intermediate_size": 16},
    "roberta": SIZES | {"intermediate_size": 16},
    "distilbert": SIZES | {"hidden_dim": 16},
    "t5": {"d_model": 16, "d_kv": 8, "d_ff": 16, "num_layers": 1, "num_decoder_layers": 1, "num_heads": 2},
    "bart": HALVES,
    "whisper": HALVES,
    "wav2vec2": SIZES | {"intermediate_size": 16, "conv_dim": [8] * 7, "ctc_loss_reduction": "mean"},
}


def tiny(kind, name, **changes):
    """The model's own configuration, with its special ids, at a tiny size."""
    config = hf.AutoConfig.from_pretrained(name)
    for key, value in (CONFIGS[config.model_type] | changes).items():
        setattr(config, key, value)
    return kind.from_config(config, attn_implementation="eager", dtype=torch.float32)


@cache
def tokenizer_of(name, **options):
    tokenizer = hf.AutoTokenizer.from_pretrained(name, **options)
    tokenizer.pad_token = tokenizer.pad_token or tokenizer.eos_token
    return tokenizer


def plain(model):
    return lambda batch: model(**batch).loss


def by_trl(kind, config, model, name, rows, options, **more):
    common = {"use_cpu": True, "bf16": False, "gradient_checkpointing": False, "report_to": []}
    args = config("trainer", per_device_train_batch_size=len(rows), **common, **options)
    tokenizer = copy.copy(tokenizer_of(name))
    trainer = kind(model=model, args=args, train_dataset=Dataset.from_list(rows), processing_class=tokenizer, **more)
    return trainer.data_collator(list(trainer.train_dataset)), lambda batch: trainer.compute_loss(model, dict(batch))


def causal(name, rows):
    model, tokenizer = tiny(hf.AutoModelForCausalLM, name), tokenizer_of(name)
    collator = hf.DataCollatorForLanguageModeling(tokenizer, mlm=False)
    return model, collator([tokenizer(row["text"]) for row in rows]), plain(model)


def sft(name, rows, **options):
    # The trainer changes the model that it is given.
    model = tiny(hf.AutoModelForCausalLM, name)
    batch, _ = by_trl(trl.SFTTrainer, trl.SFTConfig, copy.deepcopy(model), name, rows, options)
    return model, batch, plain(model)


def dpo(name, rows):
    model, other = (tiny(hf.AutoModelForCausalLM, name) for _ in range(2))
    return model, *by_trl(trl.DPOTrainer, trl.DPOConfig, model, name, rows, {}, ref_model=other)


def kto(name, rows):
    """TRL clamps its KL term at 0. With a reference model that is sure and wrong, it is above that and so counts."""
    model, other = tiny(hf.AutoModelForCausalLM, name), tiny(hf.AutoModelForCausalLM, name, initializer_range=0.5)
    theirs, loss = by_trl(trl.KTOTrainer, trl.KTOConfig, model, name, rows, {"beta": 0.02}, ref_model=other)
    assert loss(theirs) != loss(theirs | {"KL_completion_mask": torch.zeros_like(theirs["KL_completion_mask"])})

    def with_kl(batch):
        return kto_inputs(dict(batch, labels=batch["label"]), paired=False, with_kl=True)

    return model, theirs, lambda batch: loss(batch if batch is theirs else with_kl(batch))


def last_turn(name, rows):
    return sft(name, [{"prompt": row["messages"][:-1], "completion": row["messages"][-1:]} for row in rows])


def reward(name, rows):
    model = tiny(hf.AutoModelForSequenceClassification, name, num_labels=1)
    return model, *by_trl(trl.RewardTrainer, trl.RewardConfig, model, name, rows, {})


def classes(name, rows, texts="ab", limit=None, count=3):
    model, tokenizer = tiny(hf.AutoModelForSequenceClassification, name, num_labels=count), tokenizer_of(name)
    encoded = [
        dict(tokenizer(*map(row.get, texts), truncation=True, max_length=limit), label=row["label"]) for row in rows
    ]
    return model, hf.DataCollatorWithPadding(tokenizer)(encoded), plain(model)


def tags(name, rows):
    model = tiny(hf.AutoModelForTokenClassification, name, num_labels=3)
    tokenizer = tokenizer_of(name, add_prefix_space=True)
    names, encoded = sorted({tag for row in rows for tag in row["tags"]}), []
    for row in rows:
        tokens = tokenizer(row["words"], is_split_into_words=True)
        labels = [-100] * len(tokens["input_ids"])
        for word, tag in enumerate(row["tags"]):
            labels[tokens.word_to_tokens(word).start] = names.index(tag)
        encoded.append(dict(tokens, labels=labels))
    return model, hf.DataCollatorForTokenClassification(tokenizer)(encoded), plain(model)


def aligned(name, rows):
    model = tiny(hf.AutoModelForTokenClassification, name, num_labels=3)
    return model, hf.DataCollatorForTokenClassification(tokenizer_of(name))(rows), plain(model)


def seq2seq(name, rows, limit=None):
    model, tokenizer = tiny(hf.AutoModelForSeq2SeqLM, name), tokenizer_of(name)
    cut = {"truncation": True, "max_length": limit} if limit else {}
    encoded = [tokenizer(row["document"], text_target=row["summary"], **cut) for row in rows]
    return model, hf.DataCollatorForSeq2Seq(tokenizer, model)(encoded), plain(model)


def speech_batch(processor, rows, transcripts, **options):
    """As the collators of transformers' examples for speech recognition make it."""
    clips = [soundfile.read(row["audio"], dtype="float32")[0] for row in rows]
    batch = processor.feature_extractor(clips, sampling_rate=16_000, return_tensors="pt", **options)
    labels = processor.tokenizer.pad(
        [{"input_ids": ids} for ids in transcripts], return_attention_mask=True, return_tensors="pt"
    )
    return dict(batch, labels=labels["input_ids"].masked_fill(labels["attention_mask"] == 0, -100))


def whisper(name, rows, language=None, task="transcribe"):
    model, processor = tiny(hf.AutoModelForSpeechSeq2Seq, name), hf.AutoProcessor.from_pretrained(name)
    transcripts = []
    for row in rows:
        processor.tokenizer.set_prefix_tokens(language=language or row["locale"], task=task)
        transcripts.append(processor.tokenizer(row["text"])["input_ids"])
    batch = speech_batch(processor, rows, transcripts)
    assert (batch["labels"][:, 0] == model.config.decoder_start_token_id).all()
    return model, batch | {"labels": batch["labels"][:, 1:]}, plain(model)


def wav2vec2(name, rows):
    model, processor = tiny(hf.AutoModelForCTC, name), hf.AutoProcessor.from_pretrained(name)
    transcripts = [processor.tokenizer(row["text"])["input_ids"] for row in rows]
    return model, speech_batch(processor, rows, transcripts, padding=True, return_attention_mask=True), plain(model)


def translated(kind, source, target):
    """Save a tiny tokenizer of this class with no language set, as the Hub has it. Give its ids once they are set."""
    tokens = ["<s>", "<pad>", "</s>", "<unk>", *"▁abc"]
    codes = sys.modules[getattr(hf, f"{kind}Tokenizer").__module__].FAIRSEQ_LANGUAGE_CODES
    pieces = [(token, -1.0) for token in (*tokens, *codes, "<mask>")]
    vocab = (
        {"vocab": {token: n for n, token in enumerate(tokens)}, "merges": []} if kind == "Nllb" else {"vocab": pieces}
    )
    getattr(hf, f"{kind}Tokenizer")(**vocab).save_pretrained(kind)
    tokenizer = hf.AutoTokenizer.from_pretrained(kind, src_lang=source, tgt_lang=target)
    return dict(tokenizer([TRANSLATION["source"]], text_target=[TRANSLATION["target"]]))


def loss_and_gradient(model, loss):
    model.zero_grad()
    loss.backward()
    return loss.item(), torch.cat([p.grad.flatten() for p in model.parameters() if p.grad is not None])


def compared(case, dataset):
    torch.manual_seed(0)
    [ours] = Loader(dataset, batch_size=100)
    order = ours.pop("row").tolist() if "row" in ours else range(len(case.records))
    model, theirs, loss = globals()[case.reference](case.model, [case.records[row] for row in order], **case.options)
    if case.pack:
        # For FlashAttention, transformers casts float32 to a linear layer's type, and GPT-2 has no such layer.
        model.double()
    wanted, gradient = loss_and_gradient(model.eval(), loss(theirs))
    results = {}
    for attention in case.attentions:
        model.config._attn_implementation = attention
        found, our_gradient = loss_and_gradient(model, loss(ours))
        results[attention] = {
            "loss": found,
            "reference loss": wanted,
            "gradient gap": (our_gradient - gradient).abs().max().item(),
            "largest gradient": gradient.abs().max().item(),
            "rows": len(next(iter(ours.values()))),
        }
    return results


if __name__ == "__main__":
    disable_progress_bars()
    flash_on_cpu()
    with chdir(sys.argv[1]):
        results = {name: compared(case, str(number)) for number, (name, case) in enumerate(CASES.items())}
        results |= {kind: translated(kind, *codes) for kind, codes in TRANSLATORS.items()}
        Path("results.json").write_text(json.dumps(results | {"languages": TO_LANGUAGE_CODE}))
