"""Reads a multipart form within the limits. FastAPI's own forms cannot take one field as either
text or a file, ignore misspelled fields, and report a full disk as the client's mistake."""

import asyncio
import mmap
from collections.abc import AsyncGenerator, AsyncIterator, Callable, Sequence
from contextlib import asynccontextmanager, suppress
from dataclasses import dataclass
from io import BytesIO
from typing import Any

from fastapi import Request
from starlette.datastructures import UploadFile
from starlette.formparsers import MultiPartException, MultiPartParser
from starlette.requests import ClientDisconnect

from opweld.errors import unknown
from opweld_service.api.problems import Refusal
from opweld_worker.artifacts import BLOCK
from opweld_worker.errors import StorageFullError
from opweld_worker.stores import is_disk_full, readable

_MAX_TEXT_BYTES = 2**20
_MAX_FILES = 100
_MAX_TEXTS = 20
_STALL_SECONDS = 60
_PARSED_BYTES = 2**20
_CUT_BYTES = 2**23

Form = dict[str, list[UploadFile]]


@dataclass(frozen=True)
class Field:
    name: str
    description: str
    # How Swagger UI offers it. Either spelling is accepted, unless it is `required`.
    file: bool = False
    required: bool = False
    repeats: bool = False
    prefilled: str = ""

    def schema(self) -> dict[str, Any]:
        one = {"type": "string", **({"format": "binary"} if self.file else {})}
        if self.repeats:
            return {"type": "array", "items": one, "default": [], "description": self.description}
        prefilled = {} if self.file else {"default": self.prefilled}
        return {**one, **prefilled, "description": self.description}


def form_schema(fields: Sequence[Field]) -> dict[str, Any]:
    """A route's `openapi_extra`."""
    schema = {
        "type": "object",
        "properties": {field.name: field.schema() for field in fields},
        "required": [field.name for field in fields if field.required],
        "additionalProperties": False,
    }
    content = {"multipart/form-data": {"schema": schema}}
    return {"requestBody": {"required": True, "content": content}}


def declared_size(request: Request, limit: int) -> int:
    """The body's length, or 0 if it is sent in chunks."""
    size = int(request.headers.get("content-length", 0))
    _check_size(size, limit)
    return size


async def limited_body(request: Request, limit: int) -> AsyncGenerator[bytes, None]:
    received = 0
    chunks = request.stream()
    try:
        while True:
            async with asyncio.timeout(_STALL_SECONDS):
                chunk = await anext(chunks, None)
            if chunk is None:
                return
            received += len(chunk)
            _check_size(received, limit)
            yield chunk
    except TimeoutError:
        raise Refusal("upload_stalled", f"no data came for {_STALL_SECONDS} s") from None
    except ClientDisconnect:
        raise Refusal("bad_request", "the upload was cut off") from None


async def _in_large_blocks(chunks: AsyncIterator[bytes]) -> AsyncGenerator[bytes, None]:
    """Each block costs a trip to another thread, and the network gives small ones."""
    gathered, size = [], 0
    async for chunk in chunks:
        gathered.append(chunk)
        if (size := size + len(chunk)) >= _PARSED_BYTES:
            yield b"".join(gathered)
            gathered, size = [], 0
    yield b"".join(gathered)


def _check_size(size: int, limit: int) -> None:
    if size > limit:
        raise Refusal("upload_too_large", f"the upload is past the limit of {readable(limit)}")


@asynccontextmanager
async def read_form(request: Request, fields: Sequence[Field], limit: int) -> AsyncIterator[Form]:
    """Every field as a list of files. They have no name on disk, so a kill leaves nothing."""
    if not request.headers.get("content-type", "").lower().startswith("multipart/form-data"):
        raise Refusal("invalid_request", "send multipart/form-data, as `curl -F model=@FILE` does")
    parser = _Parser(
        request.headers,
        _in_large_blocks(limited_body(request, limit)),
        max_files=_MAX_FILES,
        max_fields=_MAX_TEXTS,
        max_part_size=_MAX_TEXT_BYTES,
    )
    try:
        parts = await parser.parse()
    except MultiPartException as error:
        raise Refusal("bad_request", f"cannot read the form: {error.message}") from None
    except OSError as error:
        if is_disk_full(error):
            raise StorageFullError("the API's disk is full") from error
        raise
    try:
        if not parser.complete:
            raise Refusal("bad_request", "the form ends before its last boundary")
        yield _arrange(parts.multi_items(), {field.name: field for field in fields})
    finally:
        await parts.close()


class _Parser(MultiPartParser):
    """Starlette drops an unfinished last part in silence."""

    complete = False

    def on_end(self) -> None:
        self.complete = True


def _arrange(parts: Sequence[tuple[str, str | UploadFile]], fields: dict[str, Field]) -> Form:
    form: Form = {name: [] for name in fields}
    for name, value in parts:
        if name not in fields:
            raise Refusal("invalid_request", unknown("field", name[:200], fields))
        if isinstance(value, UploadFile):
            # A browser sends a file input that was left alone as an empty part with no name.
            if value.size or value.filename:
                form[name].append(value)
        elif value.strip():
            if fields[name].file and fields[name].required:
                raise Refusal("invalid_request", f"send {name} as a file: `-F {name}=@FILE`")
            data = value.encode()
            form[name].append(UploadFile(BytesIO(data), size=len(data), filename=name))
    for name, field in fields.items():
        if field.required and not any(part.size for part in form[name]):
            raise Refusal("invalid_request", f"the field {name!r} is missing or empty")
        if len(form[name]) > 1 and not field.repeats:
            raise Refusal("invalid_request", f"the field {name!r} is given more than once")
    return form


def move_content(part: UploadFile, write: Callable[[bytes], object]) -> None:
    """Reads a part for the last time. What has been read is cut out of its file, so that it need
    never reach the disk, and its place in the page cache serves the copy."""
    while block := part.file.read(BLOCK):
        write(block)
        if (end := part.file.tell()) % _CUT_BYTES == 0:
            # Not every file system can make holes.
            with (
                suppress(OSError),
                mmap.mmap(part.file.fileno(), _CUT_BYTES, offset=end - _CUT_BYTES) as spent,
            ):
                spent.madvise(mmap.MADV_REMOVE)


async def small_content(form: Form, name: str) -> bytes:
    """The bytes of a field that is read here, or none if it is absent."""
    data = await form[name][0].read(_MAX_TEXT_BYTES + 1) if form[name] else b""
    if len(data) > _MAX_TEXT_BYTES:
        raise Refusal("invalid_request", f"{name} is past its limit of {readable(_MAX_TEXT_BYTES)}")
    return data


async def text(form: Form, name: str) -> str:
    return (await small_content(form, name)).decode("utf-8-sig", errors="replace").strip()
