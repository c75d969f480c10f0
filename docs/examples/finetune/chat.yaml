# etl build docs/examples/finetune/chat.yaml --source YOUR_CONVERSATIONS --output out/chat
source: chats.jsonl
output: out/chat
features:
  input_ids:
    type: chat
    tokenizer: HuggingFaceTB/SmolLM2-135M-Instruct
    too_long: filter
pack: {feature: input_ids, length: 1024}
