"""Scale a clip to mean 0 and variance 1, as the wav2vec2 family of models expects."""

import numpy as np

# Keeps silence finite. The models were trained with this value.
_EPSILON = 1e-7


def normalized(samples: np.ndarray) -> np.ndarray:
    centred = samples - samples.mean(dtype=np.float64)
    return (centred / np.sqrt(np.square(centred).mean() + _EPSILON)).astype(np.float32)
