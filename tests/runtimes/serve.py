"""Runs in another TensorFlow, without opweld: `serve.py WORK TARGET...`.

Serves each `WORK/TARGET/model` with the library beside it, and answers `WORK/requests.pickle`.
"""

import pickle
import platform
import sys
from pathlib import Path

import tensorflow as tf

tf1 = tf.compat.v1


def answer(output, requests):
    """The answers, and the most bytes that one op allocated for a repeat of the first request."""
    for library in (output / "lib" / platform.machine()).glob("*.so"):
        tf.load_op_library(str(library))
    with tf.Graph().as_default(), tf1.Session() as session:
        meta = tf1.saved_model.load(session, ["serve"], str(output / "model"))
        signature = meta.signature_def["serving_default"]
        fetches = {key: info.name for key, info in signature.outputs.items()}
        feeds = [{signature.inputs[key].name: v for key, v in r.items()} for r in requests]
        answers = [session.run(fetches, feed) for feed in feeds]
        trace = tf1.RunMetadata()
        session.run(fetches, feeds[0], tf1.RunOptions(trace_level="FULL_TRACE"), trace)
    nodes = (node for device in trace.step_stats.dev_stats for node in device.node_stats)
    return answers, max(memory.total_bytes for node in nodes for memory in node.memory)


def main(work, targets):
    tf1.logging.set_verbosity(tf1.logging.ERROR)
    requests = pickle.loads((work / "requests.pickle").read_bytes())
    answers = {target: answer(work / target, requests) for target in targets}
    runtime = f"TensorFlow {tf.__version__} on {platform.machine()}"
    (work / "answers.pickle").write_bytes(pickle.dumps((runtime, answers)))


if __name__ == "__main__":
    main(Path(sys.argv[1]), sys.argv[2:])
