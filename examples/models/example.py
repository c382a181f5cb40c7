"""What the builders share."""

from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import keras
import numpy as np
import tensorflow as tf

v1 = tf.compat.v1
Random = np.random.Generator


@dataclass(frozen=True)
class Example:
    """What a builder says about the model that it wrote."""

    outputs: list[str]
    # Draws inputs for a batch size, with the given share of its categories missing.
    draw: Callable[[int, float], dict[str, np.ndarray]]
    signature: str | None = "serving_default"
    # More for `about.json`, such as `per_request_inputs`.
    about: dict[str, Any] = field(default_factory=dict)


def padded_ids(random: Random, shape: tuple[int, int], words: int, missing: float) -> np.ndarray:
    """Sequences of ids from 1 up, padded with 0."""
    batch, steps = shape
    lengths = random.integers(1, steps + 1, (batch, 1)) * (random.random((batch, 1)) >= missing)
    return random.integers(1, words, shape) * (np.arange(steps) < lengths)


def export(model: keras.Model, folder: Path, random: Random) -> None:
    # Biases start at zero and scales at one, which would hide a mistake in either.
    model.set_weights([w + random.normal(0, 0.05, w.shape) for w in model.get_weights()])
    model.export(str(folder / "model"), verbose=False)
