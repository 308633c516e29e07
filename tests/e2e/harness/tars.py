"""Small root tars, made by hand."""

import io
import tarfile


def file(name, data=b"", mode=0o644, **fields):
    return entry(name, tarfile.REGTYPE, data, mode=mode, **fields)


def folder(name, mode=0o755, **fields):
    return entry(name, tarfile.DIRTYPE, mode=mode, **fields)


def entry(name, kind, data=b"", xattrs=None, **fields):
    info = tarfile.TarInfo(name)
    info.type, info.size = kind, len(data)
    for field, value in fields.items():
        setattr(info, field, value)
    for attribute, value in (xattrs or {}).items():
        info.pax_headers[f"SCHILY.xattr.{attribute}"] = value.decode(errors="surrogateescape")
    return info, data


def write(path, entries, mode="w"):
    with tarfile.open(path, mode, format=tarfile.PAX_FORMAT, encoding="utf-8") as tar:
        for info, data in entries:
            tar.addfile(info, io.BytesIO(data))
    return path


def symlink(name, target):
    return entry(name, tarfile.SYMTYPE, linkname=target)


def hard_link(name, target):
    return entry(name, tarfile.LNKTYPE, linkname=target)


def content(entries):
    """The bytes of a tar."""
    out = io.BytesIO()
    with tarfile.open(fileobj=out, mode="w", format=tarfile.PAX_FORMAT, encoding="utf-8") as tar:
        for info, data in entries:
            tar.addfile(info, io.BytesIO(data))
    return out.getvalue()
