"""Adds to a verified result what TensorFlow Serving needs. See docs/serving.md."""

from collections.abc import Sequence
from pathlib import Path

from opweld.backend import Source
from opweld.config import Config
from opweld.tf.model import Model
from opweld.tf.serving.examples import Example, replayable, write_warmup
from opweld.tf.serving.image import write_serving_folder


def equip(
    model: Model,
    result: Source,
    folder: Path,
    examples: Sequence[Example],
    config: Config,
    server_flags: Sequence[str] = (),
) -> None:
    """`model` is the original, and `folder` holds `result`.

    `examples` are generated requests, the smallest first, each with the original's answer.
    """
    if result.kind != "saved_model":
        return
    chosen = replayable(model, examples)
    write_warmup(result.path, [sample for sample, _ in chosen])
    if config.target == "native":
        write_serving_folder(model, result, folder, chosen, config, server_flags)
