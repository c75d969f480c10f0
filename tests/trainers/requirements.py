"""What each trainer's environment holds: the trainer with its own pins, beside what our package declares."""

from tests.environments import TORCH, declared

AXOLOTL = [TORCH, "axolotl==0.19.0", *declared("torch", "text", "s3", "gcs")]
# It imports requests, and does not declare that.
PYTORCH_TABULAR = [TORCH, "pytorch_tabular==1.2.0", "requests", *declared("torch")]
# Ludwig imports torchvision and torchaudio, whose builds need a torch with CUDA.
LUDWIG = ["torch==2.14.1", "torchvision==0.29.1", "torchaudio==2.11.0", "ludwig==0.11.0", *declared()]
