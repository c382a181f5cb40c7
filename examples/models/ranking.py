"""Models that score one user against many candidates."""

from collections.abc import Callable
from pathlib import Path

import keras
import numpy as np
from keras import layers, ops

from models.example import Example, Random, export, padded_ids

STEPS, WIDTH, ITEMS, FIELDS, IDS = 40, 32, 3000, 8, 200
USER_INPUTS = ["profile", "history"]


def _ranker(users: int | None, spread: Callable[..., keras.KerasTensor]) -> keras.Model:
    """Self-attention over the history, attention from the candidate, and a tower."""
    inputs = {
        "profile": keras.Input((FIELDS,), users, "int32", name="profile"),
        "history": keras.Input((STEPS,), users, "int32", name="history"),
        "item": keras.Input((), dtype="int32", name="item"),
        "details": keras.Input((FIELDS,), dtype="int32", name="details"),
    }
    profile, history = (spread(inputs[key], inputs["item"]) for key in USER_INPUTS)
    items = layers.Embedding(ITEMS, WIDTH)
    seen, candidate = items(history), items(inputs["item"])
    seen = layers.LayerNormalization()(seen + layers.MultiHeadAttention(2, WIDTH // 2)(seen, seen))
    scores = ops.einsum("btd,bd->bt", seen, layers.Dense(WIDTH)(candidate))
    weights = ops.softmax(ops.where(ops.not_equal(history, 0), scores, -1e9))
    fields = [layers.Flatten()(layers.Embedding(IDS, 16)(x)) for x in (profile, inputs["details"])]
    x = ops.concatenate([*fields, candidate, ops.einsum("bt,btd->bd", weights, seen)], 1)
    for units in (128, 64):
        x = layers.Dense(units, "relu")(x)
    return keras.Model(inputs, {"click": layers.Dense(1, "sigmoid")(x)})


def _request(random: Random, batch: int, copies: int, missing: float) -> dict[str, np.ndarray]:
    return {
        "profile": random.integers(0, IDS, (1, FIELDS)).repeat(copies, 0),
        "history": padded_ids(random, (1, STEPS), ITEMS, missing).repeat(copies, 0),
        "item": random.integers(1, ITEMS, batch),
        "details": random.integers(0, IDS, (batch, FIELDS)),
    }


def repeated_user(folder: Path, random: Random) -> Example:
    """A ranker whose client repeats the user's profile and history in each candidate's row."""
    export(_ranker(None, lambda user, _: user), folder, random)
    return Example(["click"], lambda batch, missing: _request(random, batch, batch, missing))


class _ForEachCandidate(keras.Layer):
    def call(self, user: keras.KerasTensor, item: keras.KerasTensor) -> keras.KerasTensor:
        return ops.tile(user, [ops.shape(item)[0], 1])

    def compute_output_shape(self, user_shape: tuple[int, ...], **_: object) -> tuple[object, ...]:
        return None, *user_shape[1:]


def tiled_user(folder: Path, random: Random) -> Example:
    """The same ranker, which gets the user once and tiles the inputs itself."""
    export(_ranker(1, lambda user, item: _ForEachCandidate()(user, item)), folder, random)
    return Example(
        ["click"],
        lambda batch, missing: _request(random, batch, 1, missing),
        about={"per_request_inputs": USER_INPUTS},
    )
