"""Writes the same rows in each format of requests, and reads them back as a model's feeds."""

import csv
import json

import numpy as np
import pyarrow as pa
import pyarrow.parquet
import tensorflow as tf

from opweld.backend import backend_for
from opweld.config import Config
from opweld.traffic.files import open_requests
from opweld.traffic.reading import Traffic


def write_csv(path, columns, **dialect):
    with path.open("w", newline="", encoding="utf-8") as file:
        writer = csv.writer(file, **dialect)
        writer.writerow(columns)
        for row in zip(*columns.values(), strict=True):
            writer.writerow(json.dumps(cell) if isinstance(cell, list) else cell for cell in row)
    return path


def write_parquet(path, columns):
    pyarrow.parquet.write_table(pa.table(columns), path)
    return path


def write_npz(path, columns):
    with path.open("wb") as file:
        np.savez_compressed(file, **columns)
    return path


def write_records(path, records, compression=""):
    with tf.io.TFRecordWriter(str(path), compression) as writer:
        for record in records:
            writer.write(record)
    return path


def example(row):
    message = tf.train.Example()
    for name, cell in row.items():
        for value in cell if isinstance(cell, list) else [cell] * (cell is not None):
            feature = message.features.feature[name]
            if isinstance(value, str):
                feature.bytes_list.value.append(value.encode())
            else:
                numbers = feature.float_list if isinstance(value, float) else feature.int64_list
                numbers.value.append(value)
    return message.SerializeToString(deterministic=True)


def examples(columns):
    rows = zip(*columns.values(), strict=True)
    return [example(dict(zip(columns, row, strict=True))) for row in rows]


def write_examples(path, columns, compression=""):
    return write_records(path, examples(columns), compression)


def field(number, *parts):
    """A field of a protocol buffer that holds these bytes."""
    size, prefix = sum(map(len, parts)), bytearray([number << 3 | 2])
    while size > 127:
        prefix.append(size & 127 | 128)
        size >>= 7
    return bytes([*prefix, size]) + b"".join(parts)


def predict_log(feeds, signature="serving_default"):
    tensors = {key: tf.make_tensor_proto(value).SerializeToString() for key, value in feeds.items()}
    inputs = [field(2, field(1, key.encode()), field(2, data)) for key, data in tensors.items()]
    return field(6, field(1, field(1, field(3, signature.encode())), *inputs))


def load(source):
    return backend_for(source).load(source, Config(), source.path.parent)


def traffic(path, model, **options):
    return Traffic(open_requests(path), model, **options)


def feeds(path, model, size=100):
    """Of each batch, as lists."""
    batches = traffic(path, model).batches(size)
    return [{key: array.tolist() for key, array in b.sample.feeds.items()} for b in batches]
