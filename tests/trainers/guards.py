"""What the trainers must refuse. Each function gives the errors by case, or what came of a run that was let through."""

from dataclasses import replace
from functools import partial

import torch
import transformers as hf

from etl.errors import InputError
from etl.integrations.huggingface import Shards
from tests.trainers.tasks import LLAMA, TASKS, TOKENS

TWO = LLAMA | {"num_hidden_layers": 2, "num_key_value_heads": 2}
LINEAR = {"linear_key_head_dim": 8, "linear_value_head_dim": 8, "linear_num_key_heads": 2, "linear_num_value_heads": 2}
MAMBA = {"mamba_n_heads": 4, "mamba_d_state": 8, "mamba_chunk_size": 16, "shared_intermediate_size": 16}
MODELS = {
    "Llama": (hf.LlamaForCausalLM, TWO),
    "GPT-2": (hf.GPT2LMHeadModel, TOKENS | {"n_embd": 16, "n_layer": 1, "n_head": 2}),
    "gpt-oss": (hf.GptOssForCausalLM, TWO | {"head_dim": 8, "num_local_experts": 2, "num_experts_per_tok": 1}),
    "OPT": (hf.OPTForCausalLM, TOKENS | {"hidden_size": 16, "ffn_dim": 16, "dropout": 0.0, "num_attention_heads": 2}),
    "Bloom": (hf.BloomForCausalLM, TOKENS | {"hidden_size": 16, "n_layer": 1, "n_head": 2}),
    "LFM2": (hf.Lfm2ForCausalLM, TWO | {"layer_types": ["conv", "full_attention"]}),
    "Qwen 3.5": (hf.Qwen3_5ForCausalLM, TWO | LINEAR | {"layer_types": ["linear_attention", "full_attention"]}),
    "Granite": (
        hf.GraniteMoeHybridForCausalLM,
        TWO | MAMBA | {"layer_types": ["mamba", "attention"], "num_local_experts": 0},
    ),
}


def attempt(run):
    try:
        return run()
    except InputError as error:
        return str(error)


def leak(folder, model, config, attention=None):
    """Train on several packs, and see how far their logits were from those of each document alone."""
    task, seen = replace(TASKS["packed text"], model=model, config=config), []
    settings = {"max_steps": 1, "learning_rate": 0, "use_cache": True}
    trainer = task.trainer(folder, Shards(folder / "packed text", batch_size=3), settings=settings)
    model = trainer.model
    for module in model.modules():
        if isinstance(module, torch.nn.Dropout):
            module.p = 0
    usual = model.config._attn_implementation
    model.config._attn_implementation = attention or usual
    hook = model.register_forward_hook(lambda _, __, given, out: seen.append((given, out.logits)), with_kwargs=True)
    trainer.train()
    hook.remove()
    model.config._attn_implementation = usual
    given, logits = seen[-1]
    starts = (given["position_ids"].flatten() == 0).nonzero().flatten()[1:]
    assert len(starts) >= len(logits) > 1
    alone = [model(ids[None]).logits[0] for ids in given["input_ids"].flatten().tensor_split(starts)]
    return float((torch.cat(alone) - logits.flatten(0, 1)).detach().abs().max())


def with_flash_attention(folder):
    """transformers chooses the kernel and its arguments. The kernels, which need a GPU, are played by sdpa."""
    from transformers import modeling_flash_attention_utils as flash

    def whole(q, k, v, **_):
        moved = (tensor.transpose(-2, -3) for tensor in (q, k, v))
        return torch.nn.functional.scaled_dot_product_attention(*moved, is_causal=True).transpose(-2, -3)

    def by_document(q, k, v, cu_seqlens_q, **_):
        parts = (tensor.tensor_split(cu_seqlens_q[1:-1].long()) for tensor in (q, k, v))
        return torch.cat([whole(*document) for document in zip(*parts, strict=True)])

    flash.lazy_import_flash_attention = lambda *_: ((whole, by_document, None, None, None), (lambda **_: {}, None))
    flash.fa_peft_integration_check = lambda q, k, v, *_: (q, k, v)
    return leak(folder, *MODELS["Llama"], attention="flash_attention_2")


def packs(folder):
    runs = {name: partial(leak, folder, *model) for name, model in MODELS.items()}
    return {name: attempt(run) for name, run in (runs | {"Flash": partial(with_flash_attention, folder)}).items()}


def mistakes(folder):
    def train(task, data=None, **more):
        return attempt(lambda: TASKS[task].trainer(folder, Shards(folder / (data or task)), **more).train().global_step)

    tokenizer = hf.PreTrainedTokenizerFast.from_pretrained(folder, mask_token="<s>")
    language = partial(hf.DataCollatorForLanguageModeling, tokenizer)
    return {
        "all tokens": train("text", data_collator=language(mlm=False)),
        "masking": train("text", data_collator=language()),
        "prompts too": train("text", "SFT", data_collator=language(mlm=False)),
        "label padding": train("text", data_collator=hf.DataCollatorForSeq2Seq(tokenizer, label_pad_token_id=0)),
        "one length": train("text", data_collator=hf.DataCollatorWithPadding(tokenizer, "max_length", 64)),
        "own collator": train("DPO", data_collator=lambda rows: rows),
        "settings": train("SFT", settings={"packing": True, "assistant_only_loss": True}),
        "too long": train("DPO", settings={"max_length": 20}),
        "no pairs": train("DPO", "KTO"),
        "no labels": train("SFT", "DPO"),
        "pairs for KTO": train("KTO", "DPO"),
        "unprepared": train("SFT", settings={"dataset_kwargs": {"skip_prepare_dataset": True}}),
    }


GUARDS = {"packs": packs, "mistakes": mistakes}
