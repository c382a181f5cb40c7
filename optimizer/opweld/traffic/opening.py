"""Chooses the reader for a file, and the signature for its rows."""

from collections.abc import Callable, Iterator, Mapping

from opweld.backend import RowLayout, Sample, Signature
from opweld.measure.requests import DEFAULT_SIGNATURE, input_named
from opweld.traffic import whole
from opweld.traffic.batches import Reader
from opweld.traffic.binding import Binding, fixed_batch
from opweld.traffic.csv_files import CsvTable
from opweld.traffic.files import RequestsFile
from opweld.traffic.inputs import Rows
from opweld.traffic.records import ExampleTable, holds_logs
from opweld.traffic.rows import RowReader
from opweld.traffic.tables import NpzTable, ParquetTable, Table


def reader_for(
    file: RequestsFile,
    signatures: Mapping[str, Signature],
    layouts: Callable[[str], RowLayout],
    label: str | None,
) -> Reader:
    def of_requests(read: Callable[[set[str]], Iterator[whole.Raw]]) -> Reader:
        return whole.RequestReader(file.name, read, signatures, layouts, label)

    def bind(name: str, columns: list[str]) -> Binding:
        return Binding(signatures[name], layouts(name), columns, file.kind == "tfrecord")

    names = [name for name in signatures if signatures[name].outputs]
    names.sort(key=lambda name: (name != DEFAULT_SIGNATURE, name != "predict", name))
    table: Table
    match file.kind:
        case "json":
            return of_requests(lambda ignored: whole.bodies(file, signatures, label, ignored))
        case "tfrecord":
            # A `SequenceExample` and the log of a classify request have the same fields.
            features = (f for n in names for group in layouts(n).examples.values() for f in group)
            if holds_logs(file) and not any(feature.has_steps for feature in features):
                return of_requests(lambda ignored: whole.logs(file, signatures))
            table = ExampleTable(file)
        case "npz":
            table = arrays = NpzTable(file)
            for name in names:
                if _is_one_request(arrays, signatures[name], layouts(name)):
                    wanted = {*signatures[name].inputs, label or ""}
                    used = [key for key in arrays.names if input_named(key, wanted)]
                    request = Sample(name, {key: arrays.array(key) for key in used}, "requests")

                    def read(ignored: set[str], request: Sample = request) -> Iterator[whole.Raw]:
                        ignored.update(set(arrays.names) - request.feeds.keys())
                        yield request, 1, 1.0

                    return of_requests(read)
        case "parquet":
            table = ParquetTable(file)
        case "csv":
            table = CsvTable(file, {column for name in names for column in bind(name, []).wanted})
    bindings = {name: bind(name, list(table.names)) for name in names}
    best = max(names, key=lambda name: (not bindings[name].missing, len(bindings[name].used)))
    return RowReader(file.name, table, best, bindings[best], label)


def _is_one_request(arrays: NpzTable, signature: Signature, layout: RowLayout) -> bool:
    """Whether the arrays are the inputs themselves, and cannot be cut along their first axis."""
    given = {key: name for name in arrays.names if (key := input_named(name, signature.inputs))}
    if any(key not in given for key, spec in signature.inputs.items() if not spec.optional):
        return False
    fixed = fixed_batch(signature, layout)
    axes = {Rows.of(signature.inputs[key].shape, fixed).axis for key in given}
    sizes = set(arrays.row_counts(given.values()).values())
    return bool(layout.lists or axes - {0, None}) or (len(sizes) == 2 and 1 in sizes)
