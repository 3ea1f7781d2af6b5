"""Every format, in the order in which they are asked to recognise a path, and the keys that only some have."""

from collections.abc import Mapping
from typing import Literal

from ckptbuild.formats.description import FUNCTION, Converter, Flattening, Format, InChild, Sharding, TrainersEma
from ckptbuild.options import Options, Texts, option


class NpzOptions(Options):
    compress: bool = option("Deflate the arrays.", False)


class BundleOptions(Options):
    prefix: str = option("The name of the checkpoint inside the folder.", "model.ckpt", pattern=r"^[^/\\]+$")


class TfjsOptions(Sharding):
    quantize: Literal["uint8", "uint16", "float16"] | None = option("How floating weights are stored.")


class SavedModelOptions(TrainersEma, InChild):
    model: str = option(
        "The function that builds the model, as pkg.mod:fn or file.py:fn. A .keras file needs none.",
        "",
        pattern=FUNCTION,
    )
    gin: Texts = option("Gin files to parse first.", (), is_input=True)
    bindings: Texts = option("Gin bindings, applied after the files.", ())
    root: str = option("The model's name in the training checkpoint.", "model")


class OnnxOptions(TrainersEma, InChild):
    model: str = option(
        "The function that returns the module and a tuple of example inputs, as pkg.mod:fn or file.py:fn.",
        required=True,
        pattern=FUNCTION,
    )
    gin: Texts = SavedModelOptions.fields["gin"]  # type: ignore[assignment]
    bindings: Texts = SavedModelOptions.fields["bindings"]  # type: ignore[assignment]
    key: Texts = Flattening.fields["key"]  # type: ignore[assignment]
    exclude: Texts = Flattening.fields["exclude"]  # type: ignore[assignment]
    rename: Mapping[str, str] = Flattening.fields["rename"]  # type: ignore[assignment]
    opset: int | None = option("The version of ONNX's operators. Default: PyTorch's.", minimum=1)
    dynamic_batch: bool = option("Leave the length of the inputs' first axis open.", False)


class TfliteOptions(InChild):
    quantize: Literal["float16", "int8"] | None = option("How weights are stored; int8 is dynamic-range quantisation.")


# The converter's types, and then those that llama-quantize makes with no importance matrix.
GgufType = Literal[
    "auto", "f32", "f16", "bf16", "q8_0", "tq1_0", "tq2_0",
    "q2_k", "q3_k", "q3_k_s", "q3_k_m", "q3_k_l", "q4_0", "q4_1", "q4_k", "q4_k_s", "q4_k_m", "q5_0", "q5_1", "q5_k",
    "q5_k_s", "q5_k_m", "q6_k", "iq3_s", "iq3_m", "iq4_nl", "iq4_xs", "mxfp4_moe",
]  # fmt: skip


class GgufOptions(InChild):
    llama_cpp: str = option("The folder of llama.cpp's source.", required=True, minLength=1)
    quantize: GgufType | None = option("A type of llama.cpp's converter or of llama-quantize. Default: auto, 16 bits.")


SUGGESTED = ("safetensors", "torch")  # for an export of the weights alone, the first that can hold them

# Suffixes that suggest a format whose files no average is.
UNWRITTEN = (".pb", ".weights.json")

FORMATS = [
    Format(
        "torch",
        "pytorch",
        (".pt", ".pth", ".bin"),
        export=(Flattening,),
        about="a flat state dict that loads with `weights_only=True`",
    ),
    Format(
        "safetensors",
        "safetensors",
        (".safetensors",),
        export=(Flattening, Sharding),
        as_folder="huggingface",
        weights_only=True,
        about="a file; for an `output` without that suffix, a Hugging Face folder with its side files",
    ),
    Format("parts", "parts", completing=True, composite=True),
    Format(
        "huggingface",
        "huggingface",
        holds_files=True,
        shards=(".safetensors", ".bin"),
        opened_first=("config.json", "adapter_config.json"),
        indexes=(".json",),
        structured=True,
        completing=True,
    ),
    Format("deepspeed", "deepspeed", averaged_as="safetensors"),
    Format("dtensor", "dtensor", averaged_as="safetensors"),
    Format(
        "tf_checkpoint",
        "tensorflow",
        export=(Flattening, BundleOptions),
        opened_first=("checkpoint",),
        indexes=(".index",),
        structured=True,
        object_graph=True,
        about="a folder; a TF2 input keeps its keys and a pruned object graph",
    ),
    Format(
        "saved_model",
        "savedmodel",
        export=(SavedModelOptions,),
        opened_first=("saved_model.pb",),
        object_graph=True,
        about="a SavedModel, from your model's code or a `.keras` file",
        converter=Converter(
            "saved_model",
            "tf_checkpoint",
            "TensorFlow checkpoint or Keras file",
            ("tensorflow", "keras", "tf_keras"),
            also_from=("keras",),
        ),
    ),
    Format(
        "npz",
        "npz",
        (".npz",),
        export=(Flattening, NpzOptions),
        about="a NumPy archive",
        weights_only=True,
        lacks=("bfloat16",),
    ),
    Format(
        "npy",
        "npy",
        (".npy",),
        export=(Flattening,),
        about="a pickled dict of arrays, as tensorpack wrote it",
        lacks=("bfloat16",),
    ),
    Format(
        "tfjs",
        "tfjs",
        export=(Flattening, TfjsOptions),
        opened_first=("weights_manifest.json",),
        averaged_as="safetensors",
        lacks=("float64", "float16", "bfloat16"),
        about="a folder with `weights_manifest.json` and shards",
    ),
    Format(
        "tfjs_model",
        export=(TfjsOptions, InChild),
        opened_first=("model.json",),
        about="a TF.js graph model, from a SavedModel",
        converter=Converter("tfjs_model", "saved_model", "SavedModel", ("tensorflow", "tensorflowjs")),
    ),
    Format(
        "onnx",
        suffixes=(".onnx",),
        export=(OnnxOptions,),
        about="an ONNX file, from your PyTorch code; for an `output` without that suffix, a folder with external data",
        converter=Converter("onnx_model", "torch", "", ("torch", "onnxscript", "onnxruntime"), most_in_a_file=1 << 28),
    ),
    Format(
        "tflite",
        suffixes=(".tflite",),
        export=(TfliteOptions,),
        about="a LiteRT model, from a SavedModel",
        converter=Converter("tflite_model", "saved_model", "SavedModel", ("tensorflow", "ai_edge_litert")),
    ),
    Format(
        "gguf",
        suffixes=(".gguf",),
        export=(GgufOptions,),
        about="a file for llama.cpp, from a Hugging Face folder or an adapter with `base`",
        converter=Converter("gguf_model", "huggingface", "", ("transformers",)),
    ),
    Format("keras", "keras", own_suffixes=(".weights.h5", ".h5", ".keras"), trainer="Keras"),
    Format("orbax", "orbax", nested=True, completing=True),
    Format("torch_distributed", "distributed", nested=True, completing=True, indexes=(".metadata",)),
    Format("stable-baselines3", "ckptbuild.formats.archive.baselines", own_suffixes=(".zip",), completing=True),
    Format("nemo", "ckptbuild.formats.archive.nemo", own_suffixes=(".nemo",), completing=True),
    Format("running_sum", "running_sum", averaged_as="safetensors"),
    Format("flax", "flax", own_suffixes=(".msgpack",)),
    Format("unusable", "unusable"),
]
