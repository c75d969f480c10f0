# Conversations, packed. Only the assistant's replies are trained.
source: raw/chats.jsonl
output: datasets/chats
split: {fractions: {train: 0.9, validation: 0.1}}
features:
  input_ids: {type: chat, tokenizer: models/new}
pack: {feature: input_ids, length: 256}
