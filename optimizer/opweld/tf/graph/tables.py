"""The contents of lookup tables that are filled once, when the model loads."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

import tensorflow as tf
from numpy.typing import NDArray
from tensorflow.python.eager.context import eager_mode

from opweld.tf.graph.nodes import Node, Tensor, skip_identities

_FROM_FILE = frozenset({"InitializeTableFromTextFile", "InitializeTableFromTextFileV2"})
TABLE_INITIALIZERS = _FROM_FILE | frozenset(
    {"InitializeTable", "InitializeTableV2", "LookupTableImport", "LookupTableImportV2"}
)
_TABLES = ("HashTable", "HashTableV2")

Contents = tuple[NDArray[Any], NDArray[Any]]


def table_contents(handle: Tensor, assets: Mapping[str, Path]) -> Contents | None:
    """The keys, sorted, and their values; None where they cannot be known ahead of time."""
    table = skip_identities(handle).node
    initializers = _initializers_of(table) if table.op in _TABLES else []
    if not initializers:
        return None
    # Several exports of one table each carry its initializer; TensorFlow requires them to agree.
    initializer = initializers[0]
    if initializer.op in _FROM_FILE:
        path = _asset_path(initializer.inputs[1], assets)
        keys, values = (None, None) if path is None else _read_file(table, initializer, path)
    else:
        keys, values = (skip_identities(tensor).value for tensor in initializer.inputs[1:])
    if keys is None or values is None:
        return None
    order = keys.ravel().argsort(kind="stable")
    return keys.ravel()[order], values.ravel()[order]


def drop_unused_tables(sink: Node) -> None:
    """Stops an initializer target from filling tables that nothing reads."""
    graph = sink.graph

    def fills_unused_table(node: Node) -> bool:
        if node.op not in TABLE_INITIALIZERS or node.inputs[0].op not in _TABLES:
            return False
        users = [user for alias in _aliases(node.inputs[0].node) for user in alias.users]
        return all(user.op in TABLE_INITIALIZERS for user in users)

    graph.connect(sink, controls=[c for c in sink.controls if not fills_unused_table(c)])


def _aliases(table: Node) -> list[Node]:
    """The nodes that stand for the same table."""
    if not table.attr("shared_name"):
        return [table]
    return [
        node
        for node in table.graph.nodes.values()
        if node.op == table.op
        and all(node.attrs[key] == table.attrs[key] for key in ("container", "shared_name"))
    ]


def _initializers_of(table: Node) -> list[Node]:
    found, pending = [], _aliases(table)
    while pending:
        for user in pending.pop()[0].users:
            found += [user] if user.op in TABLE_INITIALIZERS else []
            pending += [user] if user.op == "Identity" else []
    return found


def _asset_path(filename: Tensor, assets: Mapping[str, Path]) -> Path | None:
    filename = skip_identities(filename)
    if filename.op == "ReadVariableOp":
        # TensorFlow 2 keeps an asset's path in a variable, which the initializer assigns.
        users = skip_identities(filename.node.inputs[0]).users
        assigned = [user.inputs[1] for user in users if user.op == "AssignVariableOp"]
        filename = skip_identities(assigned[0]) if len(assigned) == 1 else filename
    return assets.get(filename.node.name)


def _read_file(table: Node, initializer: Node, path: Path) -> Contents | tuple[None, None]:
    """Has TensorFlow parse the file, so that every detail of its format is honoured."""
    key_dtype, value_dtype = table.attr("key_dtype"), table.attr("value_dtype")
    options = {name: initializer.attr(name) for name in initializer.attrs}
    try:
        with eager_mode():
            handle = tf.raw_ops.AnonymousHashTable(key_dtype=key_dtype, value_dtype=value_dtype)
            tf.raw_ops.InitializeTableFromTextFileV2(
                table_handle=handle, filename=str(path), **options
            )
            keys, values = tf.raw_ops.LookupTableExportV2(
                table_handle=handle, Tkeys=key_dtype, Tvalues=value_dtype
            )
    except tf.errors.OpError:
        return None, None
    return keys.numpy(), values.numpy()
