# A better and a worse reply to each prompt, for DPO.
source: raw/preferences.jsonl
output: datasets/preferences
split: {fractions: {train: 0.9, validation: 0.1}}
features:
  pair: {type: preference, tokenizer: models/new}
bucket: {feature: pair, count: 2}
