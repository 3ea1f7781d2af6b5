"""Our reader of zip archives against `zipfile`."""

import io
import random
import struct
import zipfile
from contextlib import suppress

import pytest

from ckptbuild import formats
from ckptbuild.errors import BadFile
from ckptbuild.formats import zips
from ckptbuild.storage.base import File

CONTENTS = {"a": b"", "folder/": b"", "folder/größe": bytes(3_000_000), "b": random.Random(0).randbytes(70_000)}


class InMemory(File):
    def __init__(self, data):
        super().__init__("input", len(data))
        self.data, self.reads = data, 0

    def read_into(self, buffer, offset):
        self.reads += 1
        buffer[:] = self.data[offset : offset + len(buffer)]


def zipped(contents, compression=zipfile.ZIP_STORED, comment=b"", extra=b""):
    stream = io.BytesIO()
    with zipfile.ZipFile(stream, "w") as archive:
        archive.comment = comment
        for name, content in contents.items():
            info = zipfile.ZipInfo(name)
            info.extra, info.comment = extra, comment[:9]
            archive.writestr(info, content, compression)
    return stream.getvalue()


def unzipped(data):
    with formats.translating("input"):
        archive = zips.Archive(InMemory(data))
        return {name: archive.start(name, 1 << 22) for name in archive.members}


@pytest.mark.parametrize("compression", [zipfile.ZIP_STORED, zipfile.ZIP_DEFLATED])
@pytest.mark.parametrize("form", ["plain", "zip64", "comment", "long extra field", "bytes before it"])
def test_each_member_is_read(monkeypatch, compression, form):
    if form == "zip64":
        monkeypatch.setattr(zipfile, "ZIP64_LIMIT", 10)
    comment = b"x" * 0xFFFF if form == "comment" else b""
    extra = struct.pack("<2sH", b"FB", 500) + bytes(500) if form == "long extra field" else b""
    data = bytes(1000 if form == "bytes before it" else 0) + zipped(CONTENTS, compression, comment, extra)
    archive = zips.Archive(InMemory(data))
    assert {name: archive.read(name) for name in archive.members} == unzipped(data) == CONTENTS
    assert list(archive.files()) == ["a", "folder/größe", "b"]
    assert archive.opened("b").read(5, 9) == CONTENTS["b"][5:14]


def test_a_name_in_code_page_437():
    assert unzipped(zipped({"gr??e": b"1"}).replace(b"??", "öß".encode("cp437"))) == {"größe": b"1"}


def test_a_small_member_takes_one_read():
    archive = zips.Archive(file := InMemory(zipped(CONTENTS)))
    file.reads = 0
    assert archive.read("b") == CONTENTS["b"]
    assert file.reads == 1


@pytest.mark.parametrize("compression", [zipfile.ZIP_STORED, zipfile.ZIP_DEFLATED])
@pytest.mark.parametrize("limit", [10, zipfile.ZIP64_LIMIT], ids=["zip64", "plain"])
def test_damage_is_refused_unless_zipfile_reads_the_same_or_every_member_is_whole(monkeypatch, compression, limit):
    monkeypatch.setattr(zipfile, "ZIP64_LIMIT", limit)
    good = zipped(contents := {"first": b"12" * 20, "second": b"345" * 9}, compression)
    flipped = (good[:at] + bytes([good[at] ^ 1 << bit]) + good[at + 1 :] for at in range(len(good)) for bit in range(8))
    for data in (*flipped, *(good[:size] for size in range(len(good)))):
        with suppress(BadFile):
            ours = unzipped(data)
            try:
                with zipfile.ZipFile(io.BytesIO(data)) as archive:
                    assert ours == {name: archive.read(name) for name in archive.namelist()}
            except zipfile.BadZipFile:  # it also checks sizes and offsets that nothing depends on
                assert ours == contents
