"""Any message of the public API, built from the schema's own text, so that none is left out."""

import re
import socket
import struct
from pathlib import Path

import flatbuffers

from .timing import PATIENCE_S

TEXT = re.sub(r"//.*", "", (Path(__file__).parents[3] / "proto/schema/api.fbs").read_text())
TABLES = {
    name: re.findall(r"(\w+): ([\w\[\]]+)([^;]*);", fields)
    for name, fields in re.findall(r"table (\w+) \{(.*?)\}", TEXT, re.DOTALL)
}


def _members(heading):
    return re.findall(r"\w+", re.search(heading + r" \{(.*?)\}", TEXT, re.DOTALL)[1])


CODES = _members("enum Code : ushort")
_UNION = re.search(r"union Body \{(.*?)\}", TEXT, re.DOTALL)[1]
MESSAGES = {name: int(tag) for name, tag in re.findall(r"(\w+) = (\d+)", _UNION)}
_NAMES = {tag: name for name, tag in MESSAGES.items()}


def _table(builder, name, values):
    """What is required and not given is empty. Of scalars, only a `ushort` can be given."""

    def build(kind, value):
        if kind == "string":
            return builder.CreateString(value or "")
        if kind in TABLES:
            return _table(builder, kind, value or {})
        items = [build(kind[1:-1], item) for item in value or []]
        builder.StartVector(4, len(items), 8)
        for item in reversed(items):
            builder.PrependUOffsetTRelative(item)
        return builder.EndVector()

    fields = [
        (slot, kind, values[field] if kind == "ushort" else build(kind, values.get(field)))
        for slot, (field, kind, rest) in enumerate(TABLES[name])
        if "required" in rest
        or (field in values and kind.strip("[]") in ("string", "ushort", *TABLES))
    ]
    builder.StartObject(len(TABLES[name]))
    for slot, kind, value in fields:
        add = builder.PrependUint16Slot if kind == "ushort" else builder.PrependUOffsetTRelativeSlot
        add(slot, value, 0)
    return builder.EndObject()


def frame(call, message, values, project=None):
    builder = flatbuffers.Builder()
    body, project = _table(builder, message, values), project and builder.CreateString(project)
    builder.StartObject(5)
    builder.PrependUint64Slot(0, call, 0)
    builder.PrependUint8Slot(2, MESSAGES[message], 0)
    builder.PrependUOffsetTRelativeSlot(3, body, 0)
    builder.PrependUOffsetTRelativeSlot(4, project or 0, 0)
    builder.Finish(builder.EndObject())
    return struct.pack("<I", len(builder.Output())) + builder.Output()


def _name(data):
    """That of a frame's message, or of a fault's code, and whether it is the last."""
    root = flatbuffers.Table(data, struct.unpack_from("<I", data)[0])
    byte = flatbuffers.number_types.Uint8Flags
    name, is_last = _NAMES[root.GetSlot(8, 0, byte)], root.GetSlot(6, 0, byte)
    if name == "Fault":
        root.Union(fault := flatbuffers.Table(data, 0), root.Offset(10))
        name = CODES[fault.GetSlot(4, 0, flatbuffers.number_types.Uint16Flags)]
    return name, is_last


def exchange(endpoint, token, request):
    """Sends a request right behind the greeting. Gives the names of all that comes back."""
    hello = {"min_version": 1, "max_version": 1} | ({"token": token} if token else {})
    host, port = endpoint.removeprefix("tcp://").split(":")
    with socket.create_connection((host, port), PATIENCE_S) as peer, peer.makefile("rb") as stream:
        peer.sendall(frame(0, "Hello", hello) + request)
        names, is_last = [], False
        while not is_last:
            name, is_last = _name(stream.read(struct.unpack("<I", stream.read(4))[0]))
            names.append(name)
        return names
