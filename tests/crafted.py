"""Small files made by hand, for tests that need bytes which no framework would write."""

import json
import pickle
import zipfile

from ckptbuild.formats.tensorflow import table, wire

ONE = b"\0\0\x80?"  # 1.0 as float32


def opcodes(value):
    """Those that push a plain value, with no use of the memo."""
    import pickletools

    return pickletools.optimize(pickle.dumps(value, 2))[2:-1]


def tensor(shape=(1,), strides=(1,)):
    """The opcodes of a view of the one storage that `torch_zip` writes."""
    storage = b"(" + opcodes("storage") + b"ctorch\nFloatStorage\n" + opcodes("0") + opcodes("cpu") + b"K\1tQ"
    return b"ctorch._utils\n_rebuild_tensor_v2\n(" + storage + b"K\0" + opcodes(shape) + opcodes(strides) + b"\x89}tR"


def torch_zip(path, body):
    """A PyTorch file around the opcodes of a pickle, with one storage of one number."""
    with zipfile.ZipFile(path, "w", zipfile.ZIP_DEFLATED, compresslevel=1) as archive:
        archive.writestr("a/data.pkl", b"\x80\2" + body + b".")
        archive.writestr("a/data/0", ONE)


def safetensors(path, header=None, data=ONE):
    header = header or {"w": {"dtype": "F32", "shape": [len(data) // 4], "data_offsets": [0, len(data)]}}
    text = header if isinstance(header, bytes) else json.dumps(header).encode()
    path.write_bytes(len(text).to_bytes(8, "little") + text + data)


def tf_v1(path, name, dtype=1, part=b"", values=b""):
    """A V1 checkpoint of one scalar. Each argument is a field, so it may be a number where bytes belong."""
    listed = wire.message((1, wire.message((1, wire.message((1, name), (3, dtype))))))
    saved = wire.message((2, wire.message((1, name), (2, part), (3, values))))
    path.write_bytes(table.dump({b"": listed, b"\0w": saved}))
