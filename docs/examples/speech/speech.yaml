# Two corpora as they are distributed, as Whisper's input and labels. generate.py says how to run this example.
sources:
  books:
    path: raw/librispeech
    derive: {text: lower(text)}
  voices:
    path: raw/common_voice
    derive: {speaker: client_id}
    filter: up_votes > down_votes
output: datasets/speech
split: {fractions: {train: 0.8, validation: 0.2}, by: [source, speaker]}    # validate on voices that were never heard
features:
  input_features: {type: audio, column: audio, log_mel: whisper}
  labels: {type: text, column: text, tokenizer: openai/whisper-tiny, language: en}
  speaker: {type: copy, column: speaker}
