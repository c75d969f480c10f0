# Two corpora, filtered, deduplicated and packed for pre-training. generate.py says how to run this example.
sources:
  web: {path: raw/crawl.jsonl.gz, weight: 0.7, filter: language = 'en'}
  books: {path: raw/books.parquet, weight: 0.3, derive: {text: body, url: title}}
output: datasets/corpus
quality: {column: text, rules: [gopher], sources: [web]}
decontaminate: {column: text, against: {path: raw/benchmark.jsonl, columns: [question]}}
dedup:
  - {columns: [url]}
  - {column: text, near: 0.75}
split: {fractions: {train: 0.95, validation: 0.05}}
features:
  input_ids: {type: text, column: text, tokenizer: models/new}
pack: {feature: input_ids, length: 128, strategy: concatenate}
