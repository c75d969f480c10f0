"""Seeded augmentation of audio, as a loader's `transform`."""

from etl.augment.transform import Augment

__all__ = ["Augment"]
