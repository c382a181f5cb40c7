"""TensorFlow's answers to `opweld.backend.Backend`."""

from collections.abc import Collection, Sequence
from dataclasses import replace
from pathlib import Path

import tensorflow as tf

from opweld.backend import RowLayout, Source
from opweld.config import Config
from opweld.errors import ConfigError
from opweld.sources import Limits
from opweld.tf.graph import opdefs
from opweld.tf.graph.checkpoint import give_memory_back_when_freed
from opweld.tf.io.loading import Export, read_export
from opweld.tf.io.screening import screen
from opweld.tf.io.upgrading import upgrade_graph_def
from opweld.tf.model import Model
from opweld.tf.runtime import SessionRuntime, session_config
from opweld.tf.sampling.layout import layout_of
from opweld.tf.sampling.sampler import GraphSampler


def load(
    source: Source,
    config: Config,
    scratch: Path,
    op_libraries: Sequence[Path] = (),
    limits: Limits | None = None,
) -> Model:
    give_memory_back_when_freed()
    trusted_ops = load_libraries(op_libraries)
    export = _read(source, config)
    screen(export.meta, limits, trusted_ops)
    return replace(Model.from_export(export, scratch), library_ops=frozenset(trusted_ops))


def sampler(model: Model) -> GraphSampler:
    return GraphSampler(model)


def layout(model: Model, signature: str) -> RowLayout:
    return layout_of(model.graph, model.signatures[signature])


def serve(source: Source, config: Config, op_libraries: Sequence[Path] = ()) -> SessionRuntime:
    load_libraries(op_libraries)
    export = _read(source, config)
    upgrade_graph_def(export.meta.graph_def)
    return SessionRuntime(export, session_config(config.threads))


def needed_libraries(op_libraries: Sequence[Path], ops: Collection[str]) -> list[Path]:
    return [path for path in op_libraries if not load_libraries([path]).isdisjoint(ops)]


def versions() -> dict[str, str]:
    return {"tensorflow": tf.__version__}


def load_libraries(op_libraries: Sequence[Path]) -> set[str]:
    """The names that the libraries define, their ops' among them."""
    names: set[str] = set()
    for library in op_libraries:
        try:
            names.update(dir(tf.load_op_library(str(library.resolve()))))
        except tf.errors.OpError as error:
            raise ConfigError(f"cannot load the op library {library}: {error.message}") from None
    return names


def _read(source: Source, config: Config) -> Export:
    export = read_export(source, config)
    graph_def = export.meta.graph_def
    functions = graph_def.library.function
    ops = {
        node.op for nodes in (graph_def.node, *(f.node_def for f in functions)) for node in nodes
    }
    for op in sorted(ops - {function.signature.name for function in functions}):
        opdefs.definition(op)
    return export
