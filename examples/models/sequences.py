"""Models that read a user's history, or a text."""

from pathlib import Path

import keras
from keras import layers

from models.example import Example, Random, export, padded_ids


def _bidirectional(cell: type[layers.RNN], folder: Path, random: Random) -> Example:
    history = keras.Input((None,), dtype="int32", name="history")
    items = layers.Embedding(1000, 16, mask_zero=True)(history)
    interest = layers.Bidirectional(cell(64))(items)
    outputs = {"interest": interest, "click": layers.Dense(1, "sigmoid")(interest)}
    export(keras.Model(history, outputs), folder, random)
    return Example(
        list(outputs),
        lambda batch, missing: {"history": padded_ids(random, (batch, 50), 1000, missing)},
    )


def bigru(folder: Path, random: Random) -> Example:
    """A bidirectional GRU over a padded history of up to 50 items."""
    return _bidirectional(layers.GRU, folder, random)


def bilstm(folder: Path, random: Random) -> Example:
    """A bidirectional LSTM over a padded history of up to 50 items."""
    return _bidirectional(layers.LSTM, folder, random)


def _encoder(tokens: keras.KerasTensor, causal: bool) -> keras.KerasTensor:
    mask = keras.ops.expand_dims(keras.ops.not_equal(tokens, 0), 1)
    x = layers.LayerNormalization(name="embedding_norm")(layers.Embedding(1000, 64)(tokens))
    for n in range(2):
        attended = layers.MultiHeadAttention(4, 16, name=f"attention_{n}")(
            x, x, attention_mask=mask, use_causal_mask=causal
        )
        x = layers.LayerNormalization(name=f"attention_norm_{n}")(x + attended)
        expanded = layers.Dense(128, "gelu", name=f"expand_{n}")(x)
        contracted = layers.Dense(64, name=f"contract_{n}")(expanded)
        x = layers.LayerNormalization(name=f"output_norm_{n}")(x + contracted)
    return x


def transformer(folder: Path, random: Random) -> Example:
    """A two-layer transformer encoder over 32 tokens, with five layer normalizations."""
    tokens = keras.Input((32,), dtype="int32", name="tokens")
    x = _encoder(tokens, causal=False)
    outputs = {"topic": layers.Dense(4, "softmax", name="topic")(x[:, 0])}
    export(keras.Model(tokens, outputs), folder, random)
    return Example(
        list(outputs),
        lambda batch, missing: {"tokens": padded_ids(random, (batch, 32), 1000, missing)},
    )


def next_item(folder: Path, random: Random) -> Example:
    """Causal self-attention over a left-padded history of any length, read at its last item."""
    history = keras.Input((None,), dtype="int32", name="history")
    outputs = {"interest": layers.Dense(64)(_encoder(history, causal=True)[:, -1])}
    export(keras.Model(history, outputs), folder, random)
    return Example(
        list(outputs),
        lambda batch, missing: {"history": padded_ids(random, (batch, 50), 1000, missing)[:, ::-1]},
    )
