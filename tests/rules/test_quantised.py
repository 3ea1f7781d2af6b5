"""A quantised weight's codes and scales stay together."""

import json

import keras
import numpy as np
import pytest
import torch
from safetensors.torch import load_file, save_file

FP8, CODES = torch.float8_e4m3fn, (8, 4)
# The first of each holds the codes. Of a declared one, only the config says that it is quantised.
LAYOUTS = {
    "fp8": {"weight": (FP8, CODES), "weight_scale_inv": (torch.float32, (2, 1)), "input_scale": (torch.float32, ())},
    "gptq and awq": {
        **{"qweight": (torch.int32, CODES), "qzeros": (torch.int32, (1, 4))},
        **{"scales": (torch.float16, (1, 32)), "g_idx": (torch.int32, (8,))},
    },
    "bitsandbytes int8": {"weight": (torch.int8, CODES), "SCB": (torch.float32, (8,))},
    "bitsandbytes nf4 in floats": {
        **{"weight": (torch.bfloat16, (16, 1)), "weight.absmax": (torch.float32, (2,))},
        **{"weight.quant_map": (torch.float32, (16,)), "weight.quant_state.bitsandbytes__nf4": (torch.uint8, (70,))},
    },
    "compressed-tensors": {
        **{"weight_packed": (torch.int32, CODES), "weight_scale": (torch.float32, (8, 1))},
        "weight_shape": (torch.int64, (2,)),
    },
    "quanto": {"weight._data._data": (torch.uint8, CODES), "weight._scale": (torch.float32, (8, 1))},
    "any names": {"table": (torch.int8, CODES), "step": (torch.float32, (8,))},
    "declared, any names": {"trellis": (torch.int16, CODES), "suh": (torch.float32, (8,))},
    "declared, not packed": {"weight": (torch.float32, CODES), "weight_scale": (torch.float32, (8, 1))},
}
every_layout = pytest.mark.parametrize("layout", LAYOUTS)


def save(project, layout, step, *, codes, scales):
    """The quantised module `q`, and an ordinary one."""
    state = {"q.bias": torch.full((8,), float(step)), "norm.weight": torch.full((8,), float(step))}
    for index, (name, (dtype, shape)) in enumerate(LAYOUTS[layout].items()):
        state[f"q.{name}"] = torch.full(shape, scales + 0.001 if index else codes).to(dtype)
    save_file(state, project.path(f"run/checkpoint-{step}/model.safetensors"))
    config = {"quantization_config": {"quant_method": "some"}} if "declared" in layout else {}
    project.write(f"run/checkpoint-{step}/config.json", json.dumps(config))
    return state


def assert_unit_is(path, state, *, rest):
    result = load_file(path)
    assert result.keys() == state.keys()
    for name, tensor in result.items():
        expected = rest if name in ("q.bias", "norm.weight") else state[name]
        assert (tensor.dtype, tensor.double().tolist()) == (expected.dtype, expected.double().tolist()), name


@every_layout
@pytest.mark.parametrize("running", ["false", "true"])
@pytest.mark.parametrize("change", [{"codes": 2, "scales": 1}, {"codes": 1, "scales": 2}], ids=["codes", "scales"])
def test_a_unit_that_differs_is_refused_or_copied_whole(project, layout, running, change):
    save(project, layout, 1, codes=1, scales=1)
    newest = save(project, layout, 2, **change)
    command = ("average", "run", f"--running={running}", "-o", "soup")
    assert "quantised" in project.run(*command, code=1).err
    project.run(*command, "--copy", f"q.{next(iter(LAYOUTS[layout]))}$")
    assert_unit_is(project / "soup/model.safetensors", newest, rest=torch.full((8,), 1.5))


@every_layout
@pytest.mark.parametrize(("command", "rest"), [("average", 1.5), ("export", 2)])
def test_dtype_rounds_no_scale(project, layout, command, rest):
    for step in (1, 2):
        state = save(project, layout, step, codes=1, scales=1)
    assert "keep their type" in project.run(command, "run", "--dtype", "bfloat16", "-o", "out.safetensors").err
    assert_unit_is(project / "out.safetensors", state, rest=torch.full((8,), rest, dtype=torch.bfloat16))


def test_an_export_neither_rounds_nor_drops_a_scale_in_silence(project):
    save(project, "any names", 1, codes=1, scales=1)
    refusal = project.run("export", "run", "--format", "tfjs", "--quantize", "uint8", "-o", "web", code=1)
    assert "quantised already" in refusal.err
    assert "are kept: q.step" in project.run("export", "run", "--exclude", "step", "-o", "out.safetensors").err


def test_masks_indices_and_observers_are_not_codes(project):
    for step in (1, 2):
        state = {
            **{"fc.weight_orig": torch.ones(4, 4), "fc.weight_mask": torch.ones(4, 4, dtype=torch.uint8)},
            **{"attn.bias": torch.ones(1, 1, 4, 4, dtype=torch.uint8), "attn.logit_scale": torch.ones(2)},
            **{"attn.relative_position_index": torch.ones(4, 4, dtype=torch.int32), "qat.weight": torch.ones(4, 4)},
            "qat.weight_fake_quant.scale": torch.ones(4),
            "qat.weight_fake_quant.zero_point": torch.ones(4, dtype=torch.int32),
        }
        save_file({name: t * step for name, t in state.items()}, project.path(f"run/step-{step}.safetensors"))
    project.run("average", "run", "-o", "soup.safetensors")
    for name, tensor in load_file(project / "soup.safetensors").items():
        assert (tensor == (1.5 if tensor.is_floating_point() else 2)).all(), name


@pytest.mark.parametrize("mode", ["int8", "int4"])
def test_a_quantised_keras_model_is_refused_or_copied_whole(project, mode):
    for step in (1, 2):
        keras.utils.set_random_seed(step)
        model = keras.Sequential(
            [keras.Input((4,), dtype="int32"), keras.layers.Embedding(9, 6), keras.layers.Dense(4)]
        )
        model.quantize(mode)
        model.save(project.path(f"run/epoch-{step}.keras"))
    assert "is quantised" in project.run("average", "run", "-o", "soup.keras", code=1).err
    project.run("average", "run", "--copy", "vars/0", "-o", "soup.keras")
    tokens = np.array([[1, 2, 3, 8]])
    np.testing.assert_array_equal(keras.models.load_model(project / "soup.keras")(tokens), model(tokens))
