plugins:
  - etl.integrations.axolotl.ShardsPlugin
datasets:
  - {path: "s3://bucket/datasets/chat", split: train}
test_datasets:
  - {path: "s3://bucket/datasets/chat", split: validation}

base_model: HuggingFaceTB/SmolLM2-135M-Instruct
output_dir: out/axolotl
sequence_len: 1024
micro_batch_size: 2
gradient_accumulation_steps: 2
num_epochs: 2
learning_rate: 2.0e-5
optimizer: adamw_torch
eval_strategy: epoch
save_steps: 100
auto_resume_from_checkpoints: true
