"""Each format's own framework, loading and saving. Several inputs are averaged with a NumPy loop.

frameworks.py READER WRITER OUTPUT INPUT...
"""

import importlib.util
import os
import sys
import tarfile
import tempfile

import numpy as np


def load(kind, path):
    """Tensors by name: PyTorch's from its formats, and NumPy's from the rest."""
    match kind:
        case "pt" | "legacy":
            import torch

            return torch.load(path, mmap=kind == "pt", weights_only=kind == "pt")
        case "safetensors":
            from safetensors.torch import load_file

            return load_file(path)
        case "hf" | "shards":
            shards = sorted(name for name in os.listdir(path) if name.endswith(".safetensors"))
            return {k: v for name in shards for k, v in load("safetensors", f"{path}/{name}").items()}
        case "dcp":
            import torch
            from torch.distributed import checkpoint

            listed = checkpoint.FileSystemReader(path).read_metadata().state_dict_metadata
            state = {name: torch.empty(part.size, dtype=part.properties.dtype) for name, part in listed.items()}
            checkpoint.load(state, checkpoint_id=path, no_dist=True)
            return state
        case "tf" | "saved_model":
            import tensorflow as tf

            reader = tf.train.load_checkpoint(f"{path}/model" if kind == "tf" else f"{path}/variables/variables")
            keys = (key for key, dtype in reader.get_variable_to_dtype_map().items() if dtype.is_floating)
            return {key.split("/")[0]: reader.get_tensor(key) for key in keys}
        case "npz":
            return dict(np.load(path))
        case "h5":
            import h5py

            with h5py.File(path) as file:
                return {name: layer["vars/0"][()] for name, layer in file["layers"].items()}
        case "orbax":
            import orbax.checkpoint as ocp

            return ocp.PyTreeCheckpointer().restore(os.path.abspath(path))
        case "sb3":
            from stable_baselines3.common.save_util import load_from_zip_file

            return load_from_zip_file(path, device="cpu")[1]["policy"]
        case "nemo":  # what NeMo's connector does, without NeMo's slow import
            import torch

            with tempfile.TemporaryDirectory() as folder, tarfile.open(path) as archive:
                archive.extractall(folder, filter="data")
                return torch.load(f"{folder}/model_weights.ckpt", weights_only=True)
        case "zero3":
            import runpy

            run, tag = os.path.split(path)
            return runpy.run_path(f"{run}/zero_to_fp32.py")["get_fp32_state_dict_from_zero_checkpoint"](run, tag)
        case "dtensor":
            import torch
            import torch.distributed.tensor

            ranks = [torch.load(f"{path}/{name}", mmap=True, weights_only=False) for name in sorted(os.listdir(path))]
            return {name: torch.cat([rank[name]._local_tensor for rank in ranks]) for name in ranks[0]}
        case "msgpack":
            from flax import serialization

            with open(path, "rb") as file:
                return serialization.msgpack_restore(file.read())
        case "h5_shards":
            shards = sorted(name for name in os.listdir(path) if name.endswith(".h5"))
            return {k: v for name in shards for k, v in load("h5", f"{path}/{name}").items()}
        case "tfjs":
            import json

            with open(f"{path}/weights_manifest.json") as file:
                (group,) = tensorflowjs("read_weights").read_weights(json.load(file), path)
            return {weight["name"]: weight["data"] for weight in group}


def save(kind, state, path):
    kind, _, variant = kind.partition(":")
    if kind in ("pt", "legacy", "hf", "dcp", "sb3", "nemo") or (kind == "safetensors" and "torch" in sys.modules):
        import torch

        state = {name: torch.as_tensor(tensor) for name, tensor in state.items()}
        state = {name: tensor.to(getattr(torch, variant)) for name, tensor in state.items()} if variant else state
    else:
        state = {name: np.asarray(tensor) for name, tensor in state.items()}
    match kind:
        case "pt" | "legacy":
            torch.save(state, path, _use_new_zipfile_serialization=kind == "pt")
        case "safetensors":
            library = importlib.import_module("safetensors.torch" if "torch" in sys.modules else "safetensors.numpy")
            library.save_file(state, path)
        case "hf":
            from huggingface_hub import save_torch_state_dict

            os.mkdir(path)
            save_torch_state_dict(state, path, max_shard_size="200MB")
        case "dcp":
            from torch.distributed import checkpoint

            checkpoint.save(state, checkpoint_id=path, no_dist=True)
        case "tf" | "saved_model":
            import tensorflow as tf

            root = tf.train.Checkpoint(**{name: tf.Variable(array) for name, array in state.items()})
            root.write(f"{path}/model") if kind == "tf" else tf.saved_model.save(root, path)
        case "npz":
            with open(path, "wb") as file:
                (np.savez_compressed if variant else np.savez)(file, **state)
        case "npy":
            with open(path, "wb") as file:
                np.save(file, state)
        case "h5":
            import h5py

            with h5py.File(path, "w") as file:
                file.create_group("vars")
                for name, array in state.items():
                    file[f"layers/{name}/vars/0"] = array
        case "orbax":
            import orbax.checkpoint as ocp

            ocp.PyTreeCheckpointer().save(os.path.abspath(path), state)
        case "sb3":
            from stable_baselines3.common.save_util import save_to_zip_file

            save_to_zip_file(path, data={}, params={"policy": state}, pytorch_variables={})
        case "nemo":
            with tempfile.TemporaryDirectory() as folder, tarfile.open(path, "w:") as archive:
                torch.save(state, f"{folder}/model_weights.ckpt")
                with open(f"{folder}/model_config.yaml", "w") as file:
                    file.write("{}")
                archive.add(folder, arcname=".")
        case "msgpack":
            from flax import serialization

            with open(path, "wb") as file:
                file.write(serialization.msgpack_serialize(state, in_place=True))
        case "h5_shards":
            from keras.src.saving.saving_lib import ShardedH5IOStore

            os.mkdir(path)
            store = ShardedH5IOStore(f"{path}/model.weights.json", max_shard_size=0.2, mode="w")
            for name, array in state.items():
                store.make(f"layers/{name}")["0"] = array
            store.close()
        case "tfjs":
            os.mkdir(path)
            group = [{"name": name, "data": array} for name, array in state.items()]
            quantization = {variant: True} if variant else None
            tensorflowjs("write_weights").write_weights([group], path, quantization_dtype_map=quantization)


def tensorflowjs(module):
    """One of its modules without the package's slow __init__, which favours the peer."""
    sys.modules["tensorflowjs"] = importlib.util.module_from_spec(importlib.util.find_spec("tensorflowjs"))
    return importlib.import_module(f"tensorflowjs.{module}")


if __name__ == "__main__":
    os.environ["DS_ACCELERATOR"] = "cpu"
    reader, writer, output, first, *rest = sys.argv[1:]
    total = load(reader, first)
    if rest:
        total = {name: np.array(tensor) for name, tensor in total.items()}
        for path in rest:
            for name, tensor in load(reader, path).items():
                total[name] += np.asarray(tensor)
        for array in total.values():
            array /= 1 + len(rest)
    save(writer, total, output)
