"""TensorFlow checkpoints, read and written without TensorFlow."""

from ckptbuild.storage.entries import Entry

_MAGIC = (0xDB4775248B80FB57).to_bytes(8, "little")


def recognise(entry: Entry, head: bytes) -> bool:
    if not entry.exists():
        return entry.plus(".index").is_file()
    if not entry.is_file():
        return False
    file = entry.open()
    return file.size >= 48 and file.read(file.size - 8, 8) == _MAGIC
