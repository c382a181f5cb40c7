"""Archives, and the smallest files that count as models, made without TensorFlow."""

import io
import tarfile
import zipfile


def field(number, content):
    """One length-delimited protobuf field."""
    size, length = len(content), b""
    while size >= 128:
        length, size = length + bytes([size & 127 | 128]), size >> 7
    return bytes([number << 3 | 2]) + length + bytes([size]) + content


NODE = field(1, field(1, b"x") + field(2, b"Placeholder"))
GRAPH = NODE * 3
SAVED_MODEL = b"\x08\x01" + field(2, field(1, field(4, b"serve")) + field(2, GRAPH))
ONNX = b"\x08\x08" + field(2, b"pytorch") + field(7, field(1, field(4, b"Relu")) * 3)


def onnx_with_data(*locations):
    entries = (field(13, field(1, b"location") + field(2, name)) for name in locations)
    return b"\x08\x08" + field(7, b"".join(field(5, entry) for entry in entries))


def link(target, kind=tarfile.SYMTYPE):
    member = tarfile.TarInfo()
    member.type, member.linkname = kind, str(target)
    return member


def tar_of(members, mode="w:gz"):
    """`members` maps names to bytes, or to a `TarInfo` for anything but a plain file."""
    buffer = io.BytesIO()
    with tarfile.open(fileobj=buffer, mode=mode) as tar:
        for name, content in members.items():
            if isinstance(content, tarfile.TarInfo):
                content.name = name
                tar.addfile(content)
            else:
                member = tarfile.TarInfo(name)
                member.size = len(content)
                tar.addfile(member, io.BytesIO(content))
    return buffer.getvalue()


def tar_zst_of(members):
    from backports import zstd

    return zstd.compress(tar_of(members, "w"))


def zip_of(members, method=zipfile.ZIP_DEFLATED):
    buffer = io.BytesIO()
    with zipfile.ZipFile(buffer, "w", method) as zipped:
        for name, content in members.items():
            zipped.writestr(name, content)
    return buffer.getvalue()


def write_files(folder, files):
    for name, content in files.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_bytes(content)
    return folder
