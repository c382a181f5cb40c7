"""Runs a saved model as TensorFlow Serving does: in a Session, with Grappler on."""

import re
from collections import defaultdict
from collections.abc import Callable
from typing import Any

import numpy as np
import tensorflow as tf
from tensorflow.core.protobuf.config_pb2 import CallableOptions, ConfigProto, RunMetadata

from opweld.backend import Arrays, NodeTime, OpProfile, RejectedError
from opweld.errors import ModelError
from opweld.tf.io.loading import Export
from opweld.tf.io.signatures import read_signatures

_BOOKKEEPING = frozenset({"_Arg", "_Retval", "Const", "NoOp"})
_PROFILED_RUNS = 5


def session_config(threads: int) -> Any:
    # -1 runs the graph on the caller's thread; a hand-off costs more than a fused model.
    return ConfigProto(
        intra_op_parallelism_threads=threads,
        inter_op_parallelism_threads=-1 if threads == 1 else threads,
        allow_soft_placement=True,
    )


class SessionRuntime:
    def __init__(self, export: Export, config: Any) -> None:
        self._signatures = read_signatures(export.meta)
        self._callables: dict[tuple[str, tuple[str, ...], bool], Callable[..., Any]] = {}
        tf.compat.v1.logging.set_verbosity(tf.compat.v1.logging.ERROR)
        with tf.Graph().as_default():
            self._session = tf.compat.v1.Session(config=config)
            try:
                self._load(export)
            except (tf.errors.OpError, ValueError) as error:
                raise ModelError(_reason(error)) from None

    def _load(self, export: Export) -> None:
        tf.import_graph_def(export.meta.graph_def, name="")
        feeds = {}
        if export.folder:
            assets = export.folder / "assets"
            feeds = {a.tensor_info.name: str(assets / a.filename) for a in export.assets}
            saver, prefix = export.meta.saver_def, export.folder / "variables" / "variables"
            if saver.restore_op_name and prefix.with_suffix(".index").exists():
                self._session.run(
                    saver.restore_op_name, {saver.filename_tensor_name: str(prefix), **feeds}
                )
        # Even with nothing to initialize, a run places the graph and so finds missing kernels.
        self._session.run(_served_initializers(export) or tf.no_op(), feeds)

    def run(self, signature: str, feeds: Arrays) -> Arrays:
        outputs = self._signatures[signature].outputs
        if not outputs:
            return {}
        try:
            values = self._callable(signature, feeds)(*feeds.values())
        except tf.errors.OpError as error:
            raise RejectedError(_reason(error)) from None
        return {
            key: np.array(value, object if spec.dtype == "string" else None)
            for (key, spec), value in zip(outputs.items(), values, strict=True)
        }

    def caller(self, signature: str, feeds: Arrays) -> Callable[[], object]:
        call, values = self._callable(signature, feeds), list(feeds.values())
        return lambda: call(*values)

    def profile(self, signature: str, feeds: Arrays) -> list[OpProfile]:
        call = self._callable(signature, feeds, traced=True)
        call(*feeds.values(), run_metadata=RunMetadata())
        nanoseconds: dict[str, dict[str, list[int]]] = defaultdict(lambda: defaultdict(list))
        for _ in range(_PROFILED_RUNS):
            trace = RunMetadata()
            call(*feeds.values(), run_metadata=trace)
            for stats in (n for device in trace.step_stats.dev_stats for n in device.node_stats):
                label = re.search(r" = (\w+)\(", stats.timeline_label)
                if label and label[1] not in _BOOKKEEPING:
                    spent = stats.op_end_rel_nanos - stats.op_start_rel_nanos
                    nanoseconds[label[1]][stats.node_name].append(spent)
        profiles = [_op_profile(op, nodes) for op, nodes in nanoseconds.items()]
        return sorted(profiles, key=lambda profile: -profile.microseconds)

    def close(self) -> None:
        self._callables.clear()
        self._session.close()

    def _callable(self, signature: str, feeds: Arrays, traced: bool = False) -> Callable[..., Any]:
        """Cached, because each new one runs Grappler again."""
        call = (signature, tuple(feeds), traced)
        if call not in self._callables:
            specs = self._signatures[signature]
            options = CallableOptions(
                # A frozen graph's keys are tensor names, also where no output needs the input.
                feed=[specs.inputs[key].name if key in specs.inputs else key for key in feeds],
                fetch=[spec.name for spec in specs.outputs.values()],
            )
            if traced:
                options.run_options.trace_level = options.run_options.SOFTWARE_TRACE
            self._callables[call] = self._session._make_callable_from_options(options)
        return self._callables[call]


def _op_profile(op: str, nanoseconds: dict[str, list[int]]) -> OpProfile:
    nodes = [
        NodeTime(name, len(times) // _PROFILED_RUNS, sum(times) / _PROFILED_RUNS / 1000)
        for name, times in nanoseconds.items()
    ]
    return OpProfile(op, sum(n.runs for n in nodes), sum(n.microseconds for n in nodes), nodes)


def _served_initializers(export: Export) -> list[str]:
    """Only tf.Transform's loader runs the initializers that no main op gathers."""
    is_transform = "transform" in export.meta.meta_info_def.tags
    is_skipped = export.initializer_collection == "table_initializer" and not is_transform
    return [] if is_skipped else export.initializers


def _reason(error: Exception) -> str:
    """TensorFlow's message, without the Python stack and the list of kernels that it appends."""
    message = str(getattr(error, "message", error))
    message = re.sub(r"Graph execution error:|Detected at node.*?\nNode: ", "", message, flags=re.S)
    message = re.split(r"Original stack trace|Registered devices|Registered kernels", message)[0]
    return " ".join(message.split())[:600]
