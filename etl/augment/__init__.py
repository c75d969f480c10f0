"""Seeded augmentation of audio and images, as a loader's `transform`."""

from etl.augment.images import CropAndFlip
from etl.augment.transform import Augment

__all__ = ["Augment", "CropAndFlip"]
