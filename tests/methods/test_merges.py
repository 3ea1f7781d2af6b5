"""The merges against plain NumPy, bit for bit, and what they do with special values and bad input."""

import json
import threading

import merge_formulas
import numpy as np
import pytest
import torch
from safetensors.torch import load_file, save_file

import ckptbuild
from ckptbuild.storage import threads
from ckptbuild.tensors import kernels
from ckptbuild.tensors.kernels.pytorch import TorchBackend

SIZES = {"one": 1, "odd": 37, "groups": 5003, "blocks": (1 << 19) + 2071, "empty": 0}
KEYS = {
    "task_arithmetic": {"weights": [0.6, -0.3, 1.1], "scale": 0.7},
    "ties": {"weights": [0.6, 0.3, 1.1], "density": [0.3, 0.05, 1]},
    "dare": {"weights": [0.6, 0.3, 1.1], "density": 0.3, "seed": 5, "normalize": True},
    "dare_ties": {"density": [0.3, 0.9, 1], "scale": 0.5},
    "slerp": {"t": 0.3},
    "model_stock": {},
}


def models(sizes, count=3, dtype=torch.float32):
    """A base, and then fine-tunes that share a part of their change."""
    torch.manual_seed(0)
    base, shared = ({name: torch.randn(size, dtype=torch.float64) for name, size in sizes.items()} for _ in range(2))
    tuned = [{n: t + 0.1 * (shared[n] + torch.randn_like(t)) for n, t in base.items()} for _ in range(count)]
    return [{name: tensor.to(dtype) for name, tensor in state.items()} for state in (base, *tuned)]


def declare(project, states, method, **keys):
    paths = [f"m{index}/w.safetensors" for index in range(len(states))]
    for state, path in zip(states, paths, strict=True):
        save_file(state, project.path(path))
    inputs = {"from": paths[1:3]} if method == "slerp" else {"from": paths[1:], "base": paths[0]}
    project.manifest(json.dumps({"averages": {"mix": {**inputs, "method": method, **keys}}}))


def merged(project, states, method, **keys):
    declare(project, states, method, **keys)
    project.build("--force")
    return load_file(project / "build/mix.safetensors")


def assert_formula(result, states, name, method, **keys):
    base, *inputs = (state[name].double().numpy().ravel() for state in states)
    wanted = merge_formulas.merge(name, base, inputs[: 2 if method == "slerp" else None], method, **keys)
    wanted = torch.from_numpy(wanted).to(torch.float64 if result[name].dtype == torch.float64 else torch.float32)
    assert torch.equal(result[name].ravel().view(torch.uint8), wanted.to(result[name].dtype).view(torch.uint8)), name


@pytest.fixture(params=["1 thread", "5 threads", "torch on the CPU", "cuda"])
def machine(request, monkeypatch):
    count = 1 if request.param == "1 thread" else 5
    monkeypatch.setattr(threads, "THREADS", count)
    monkeypatch.setattr(threads, "_slots", threading.Semaphore(count))
    if request.param == "cuda" and not torch.cuda.is_available():
        pytest.skip("no CUDA device")
    if "thread" not in request.param:
        backend = TorchBackend("cuda" if request.param == "cuda" else "cpu")
        monkeypatch.setattr(kernels, "gpu", lambda device: backend)


@pytest.mark.parametrize("dtype", [torch.float64, torch.float32, torch.bfloat16, torch.float16], ids=str)
@pytest.mark.parametrize("method", KEYS)
def test_the_bits_are_those_of_the_formula(project, machine, method, dtype):
    states = models(SIZES, dtype=dtype)
    result = merged(project, states, method, **KEYS[method])
    for name in SIZES.keys() - {"empty"}:
        assert_formula(result, states, name, method, **KEYS[method])


@pytest.mark.parametrize("method", ["ties", "dare_ties", "model_stock"])
def test_many_inputs_are_taken_in_parts_of_blocks(project, method):
    states, keys = models({"w": 300_000}, 9, torch.float64), {} if method == "model_stock" else {"density": 0.4}
    assert_formula(merged(project, states, method, **keys), states, "w", method, **keys)
    assert project.states() == {"mix": "fresh"}


def test_dare_keeps_its_share_independently(project):
    states = [{name: torch.full([200_000], value) for name in "ab"} for value in (0.0, 1.0, 2.0)]
    results = [merged(project, states, "dare", density=0.25, seed=seed) for seed in (0, 1)]
    codes = [(result[name] / 4).int().numpy() for result in results for name in "ab"]
    masks = np.array([code >> bit & 1 for code in codes for bit in (0, 1)])
    assert np.abs(masks.mean(1) - 0.25).max() < 0.005
    series = [*masks, *(np.roll(masks[0], lag) for lag in (1, 2, 16, 1024, 65536))]
    assert np.abs(np.corrcoef(series) - np.eye(len(series))).max() < 0.012


@pytest.mark.parametrize("method", KEYS)
def test_masks_frozen_weights_counters_and_copies(project, machine, method):
    states = models({"w": 100, "stat": 4})
    for index, state in enumerate(states):
        state["w"][7] = -torch.inf
        state |= {"frozen": torch.tensor([-0.0, 0.1, -3.0]), "zeros": torch.zeros(3), "count": torch.tensor(index)}
    result, last = merged(project, states, method, copy="stat", **KEYS[method]), states[2 if method == "slerp" else 3]
    assert result["w"][7] == -torch.inf and result["w"].isfinite().sum() == 99
    for name in ("frozen", "zeros", "count", "stat"):
        assert result[name].numpy().tobytes() == last[name].numpy().tobytes(), name
    result["w"][7] = 0
    for state in states:
        state["w"][7] = 0
    assert_formula(result, states, "w", method, **KEYS[method])


@pytest.mark.parametrize("value", [torch.nan, torch.inf])
@pytest.mark.parametrize("method", KEYS)
def test_a_nan_is_refused_even_where_it_would_be_dropped(project, machine, method, value):
    states = models({"w": 100})
    states[2]["w"][50] = value
    keys = {"density": 0.01} if "density" in KEYS[method] else {}
    declare(project, states, method, **keys)
    assert "m2/w.safetensors: 'w' holds a NaN or an infinity" in project.failure()
    assert (~merged(project, states, method, nonfinite="allow", **keys)["w"].isfinite()).nonzero().tolist() == [[50]]


@pytest.mark.parametrize(
    ("name", "values", "message"),
    [("w", (0, 6e4, 6e4), "'w' overflows float16"), ("bn.running_var", (3, 1, 1), "'bn.running_var' negative")],
)
def test_a_result_that_cannot_be_used_is_refused(project, name, values, message):
    declare(project, [{name: torch.full([3], value).half()} for value in values], "task_arithmetic")
    assert message in project.failure()


def test_dtype_rounds_once(project):
    states = models({"w": 100}, dtype=torch.bfloat16)
    result = merged(project, states, "task_arithmetic", dtype="float32", scale=0.3)
    assert result["w"].dtype == torch.float32
    assert_formula(result, states, "w", "task_arithmetic", scale=0.3)


def test_complex_numbers_are_pairs_of_real_ones(project):
    states = models({"w": 600_000}, 2)
    pairs = [{"w": torch.view_as_complex(state["w"].view(-1, 2))} for state in states]
    for method in ("ties", "dare"):
        result = {"w": torch.view_as_real(merged(project, pairs, method, density=0.3)["w"])}
        assert_formula(result, states, "w", method, density=0.3)


def test_names_match_across_a_prefix_and_old_spellings(project):
    states = models({"h.0.w": 4, "h.0.LayerNorm.weight": 4}, 2)
    old = {name.replace("weight", "gamma"): tensor for name, tensor in states[0].items()}
    tuned = [{f"transformer.{name}": tensor for name, tensor in state.items()} for state in states[1:]]
    result = merged(project, [old | {"h.0.attn.bias": torch.ones(2)}, *tuned], "task_arithmetic")
    assert result.keys() == {*old, "h.0.attn.bias"}
    result["h.0.LayerNorm.weight"] = result["h.0.LayerNorm.gamma"]
    for name in states[0]:
        assert_formula(result, states, name, "task_arithmetic")


def test_a_trainers_files_merge_under_their_key(project):
    states = models({"w": (4, 3)}, 2)
    for index, state in enumerate(states):
        state["w"] = state["w"].t()
        torch.save({"model": state, "ema": {"w": torch.full([2], float(index))}}, project / f"{'xyz'[index]}.pt")
    project.run("average", "y.pt", "z.pt", "--base", "x.pt", "--key", "model", "--method", "model_stock", "-o", "o.pt")
    result = torch.load(project / "o.pt")
    assert_formula(result["model"], states, "w", "model_stock")
    assert result["ema"]["w"].tolist() == [0, 0]


def test_another_base_is_refused(project):
    states = models({"a": (128, 128), "b": (128, 128)})
    declare(project, [{name: torch.randn(128, 128) for name in "ab"}, *states[1:]], "ties", density=0.5)
    assert "it is unrelated to m0/w.safetensors" in project.failure()


@pytest.mark.parametrize(
    ("who", "change", "message"),
    [
        ([2], {"h.1.w": None}, "m2/w.safetensors: it has no 'h.1.w'"),
        ([1, 2], {"h.1.w": None}, "it has no 'h.1.w'"),
        ([1, 2], {"lm_head.weight": None}, "it has no 'lm_head.weight'"),
        ([1], {"new": torch.ones(2)}, "m1/w.safetensors: the base has no 'new'"),
        ([1], {"h.0.w": torch.ones(5)}, "'h.0.w' is [5], but [4] in the base"),
        ([0], {"h.0.w": torch.ones(4, dtype=torch.int8)}, "'h.0.w' is float32, but int8 in the base"),
    ],
)
def test_a_tensor_that_does_not_fit_is_named(project, who, change, message):
    states = models({"h.0.w": 4, "h.1.w": 4, "lm_head.weight": 4}, 2)
    for index in who:
        states[index] = {name: tensor for name, tensor in (states[index] | change).items() if tensor is not None}
    declare(project, states, "task_arithmetic")
    assert message in project.failure()


@pytest.mark.parametrize("lacking", [[], [0], [1, 2, 3]])
def test_a_head_that_is_stored_as_a_copy_stays_one(project, lacking):
    states = models({"embed.weight": (9, 4)})
    for state in (state for index, state in enumerate(states) if index not in lacking):
        state["lm_head.weight"] = state["embed.weight"].clone()
    result = merged(project, states, "dare", density=0.5)
    assert result.keys() == states[0].keys()
    assert torch.equal(result.get("lm_head.weight", result["embed.weight"]), result["embed.weight"])
    assert_formula(result, states, "embed.weight", "dare", density=0.5)


def test_a_pattern_for_one_name_of_a_tied_weight_holds_for_both(project):
    states = models({"embed": 4}, 2)
    for index, state in enumerate(states):
        torch.save(state | {"head": state["embed"]}, project.path(f"m{index}/w.pt"))
    flags = "--base", "m0/w.pt", "--method", "task_arithmetic", "--tensors", "{head: {weights: [0, 0]}}"
    project.run("average", "m1/w.pt", "m2/w.pt", *flags, "-o", "out.pt")
    result = torch.load(project / "out.pt")
    assert result["head"].data_ptr() == result["embed"].data_ptr() and torch.equal(result["head"], states[0]["embed"])


def test_numbers_vary_by_tensor_and_by_layer(project):
    names = ["embed", *(f"h.{layer}.{part}" for layer in range(5) for part in ("mlp", "attn")), "vision.1.mlp"]
    states, tensors = models(dict.fromkeys(names, 64), 2), {}
    tensors[r"embed|h\.4\.mlp"] = {"weights": [1, 0]}
    tensors[r"\.mlp"] = {"density": {"layers": [0.25, 0.75, 0.5]}}
    keys = {"weights": [{"layers": [0, 1]}, 0.5], "density": 0.125, "normalize": False}
    result = merged(project, states, "ties", **keys, tensors=tensors)
    for name, own in {
        "embed": {"weights": [1, 0]},
        "h.4.mlp": {"weights": [1, 0]},
        "h.0.mlp": {"weights": [0, 0.5], "density": 0.25},
        "h.1.mlp": {"weights": [0.25, 0.5], "density": 0.5},
        "h.3.mlp": {"weights": [0.75, 0.5], "density": 0.625},
        "vision.1.mlp": {"weights": [1, 0.5], "density": 0.5},
        "h.2.attn": {"weights": [0.5, 0.5]},
    }.items():
        assert_formula(result, states, name, "ties", **keys | own)
    assert [row["weight"] for row in project.build()["mix"]["inputs"]] == [None, pytest.approx(0.5), 0.5]
    declare(project, states, "ties", **keys, tensors=dict(reversed(tensors.items())))
    assert project.build()["mix"]["reasons"] == ["'tensors' changed"]
    project.run("clean")
    assert not (project / "build/mix.safetensors").exists()


def test_weighted_varies_too_from_flags_and_python(project, monkeypatch):
    for name, value in (("b", 0.0), ("a", 8.0)):
        save_file({f"h.{layer}.w": torch.tensor([value]) for layer in range(4)}, project / f"{name}.safetensors")
    paths, tensors = ["b.safetensors", "a.safetensors"], {r"h\.2": {"weights": [3, 1]}}
    flags = "--weights", "1,{layers: [0, 3]}", "--tensors", json.dumps(tensors)
    project.run("average", *paths, "--method", "weighted", *flags, "-o", "flags.safetensors")
    assert [tensor.item() for tensor in load_file(project / "flags.safetensors").values()] == [0, 4, 2, 6]
    monkeypatch.chdir(project.root)
    ckptbuild.average(paths, "py.safetensors", method="weighted", weights=(1, {"layers": (0, 3)}), tensors=tensors)
    assert (project / "py.safetensors").read_bytes() == (project / "flags.safetensors").read_bytes()


@pytest.mark.parametrize(
    ("method", "keys", "message"),
    [
        ("ties", {}, "method ties needs 'density'"),
        ("ties", {"density": 0}, "'density' must be above 0"),
        ("ties", {"density": {"layers": [0.5, 2]}}, "'layers' must be at most 1"),
        ("ties", {"density": {"layer": [0.5]}}, "did you mean 'layers'"),
        ("ties", {"density": [0.5, 0.5]}, "there are 2 densities for 3 checkpoints"),
        ("ties", {"density": 1, "weights": [{"layers": [1, -3]}, 0.5, 0.5]}, "'weights' for 'h.1.w': they sum to"),
        ("dare", {"density": 1, "tensors": {"w": {"weights": [1]}}}, "there are 1 weights for 3"),
        ("dare", {"density": 1, "tensors": {"w": {"t": 1}}}, "sets 't', which this method does not have"),
        ("dare", {"density": 1, "tensors": {"(": {"scale": 1}}}, "is not a regex"),
        ("dare", {"density": 1, "tensors": {"typo": {"scale": 1}}}, "'typo', which matches no tensor"),
        ("task_arithmetic", {"base": None}, "needs 'base'"),
        ("task_arithmetic", {"optimizer": "average"}, "combines only weights"),
        ("slerp", {"from": ["m1/w.safetensors"]}, "slerp takes 2 checkpoints, not 1"),
        ("model_stock", {"from": ["m1/w.safetensors"]}, "at least 2"),
        ("model_stock", {"from": ["m1/w.safetensors"] * 33}, "at most 32"),
    ],
)
def test_keys_that_make_no_sense_are_refused(project, method, keys, message):
    declare(project, models({f"h.{layer}.w": 4 for layer in range(3)}), method, **keys)
    project.manifest((project / "ckptbuild.yaml").read_text().replace('"base": null, ', ""))
    outcome = project.run("build", code=None)
    assert outcome.code and message in outcome.out + outcome.err


def test_a_matrix_sweeps_methods_and_numbers(project):
    states, matrix = models({"w": 64}), {"how": ["ties", "dare_ties"], "kept": [0.25, 0.5]}
    declare(project, states, "${how}", density="${kept}", weights=["${kept}", 1, 1], matrix=matrix)
    targets = list(project.build().values())
    for target, (how, kept) in zip(targets, [(h, k) for h in matrix["how"] for k in matrix["kept"]], strict=True):
        assert_formula(load_file(project / target["output"]), states, "w", how, density=kept, weights=[kept, 1, 1])


def test_a_sweep_gives_a_key_to_the_methods_that_take_it(project):
    states = models({"w": 64})
    declare(project, states, "${how}", density=0.25, matrix={"how": ["task_arithmetic", "ties"]})
    plain, ties = (load_file(project / target["output"]) for target in project.build().values())
    assert_formula(plain, states, "w", "task_arithmetic")
    assert_formula(ties, states, "w", "ties", density=0.25)
    declare(project, states, "${how}", density=0.5, matrix={"how": ["task_arithmetic", "ties"]})
    assert project.states() == {"mix@task_arithmetic": "fresh", "mix@ties": "built"}
    declare(project, states, "${how}", density=0.5, matrix={"how": ["task_arithmetic", "model_stock"]})
    assert "'density' is for method" in project.run(code=2).err
