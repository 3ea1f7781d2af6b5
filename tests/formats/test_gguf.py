"""Hugging Face models converted by llama.cpp's converter, and judged by its programs."""

import os
import shutil
import subprocess
from pathlib import Path

import gguf
import numpy as np
import peft
import pytest
import torch
import transformers
from huggingface_hub import snapshot_download

LLAMA = Path(__file__).parents[2] / ".venv-llama"
pytestmark = pytest.mark.skipif(not (LLAMA / "source").exists(), reason="run scripts/setup-llama-cpp")


@pytest.fixture
def programs(monkeypatch):
    monkeypatch.setenv("PATH", str(LLAMA / "programs/bin"), prepend=os.pathsep)
    if not shutil.which("llama-completion"):
        pytest.skip("llama.cpp's programs are not installed; scripts/setup-llama-cpp needs micromamba for them")


@pytest.fixture(scope="module")
def smol():
    try:
        return snapshot_download("HuggingFaceTB/SmolLM2-135M-Instruct", allow_patterns=["*.json", "model.safetensors"])
    except OSError as error:
        pytest.skip(f"SmolLM2 cannot be downloaded: {error}")


@pytest.fixture
def one_thread():
    """Beside other tests, PyTorch's threads spend minutes waiting for each other."""
    threads = torch.get_num_threads()
    torch.set_num_threads(1)
    yield
    torch.set_num_threads(threads)


def save_tiny(project, smol):
    """With a real tokenizer, since the converter knows each by its behaviour."""
    sizes = {"hidden_size": 32, "intermediate_size": 32, "num_hidden_layers": 1, "num_attention_heads": 1}
    model = transformers.LlamaForCausalLM(transformers.LlamaConfig(vocab_size=49152, tie_word_embeddings=True, **sizes))
    model.save_pretrained(project / "model")
    for file in Path(smol).glob("tokenizer*.json"):
        shutil.copy(file, project / "model")
    return model


def declare(project, keys="", source=LLAMA / "source"):
    project.manifest(f"exports: {{chat: {{from: ./model, format: gguf, llama_cpp: '{source}'{keys}}}}}")


def test_smollm2_with_a_folded_adapter_generates_what_the_adapter_learnt(project, smol, programs, one_thread):
    prompt, learnt = "The keeper of the lighthouse eats", " purple marmalade"
    torch.manual_seed(0)
    model = transformers.AutoModelForCausalLM.from_pretrained(smol, dtype=torch.float32)
    model = peft.get_peft_model(model, peft.LoraConfig(target_modules=r".*\.29\.mlp\.down_proj"))
    tokenizer, optimizer = transformers.AutoTokenizer.from_pretrained(smol), torch.optim.Adam(model.parameters(), 0.03)
    tokens = tokenizer(prompt + learnt, return_tensors="pt").input_ids
    labels = tokens.clone()
    labels[0, : len(tokenizer(prompt).input_ids)] = -100
    for _ in range(20):
        optimizer.zero_grad()
        (loss := model(tokens, labels=labels).loss).backward()
        optimizer.step()
        if loss < 0.05:
            break
    model.save_pretrained(project / "model")
    declare(project, f", base: '{smol}', quantize: q4_k_m")
    built = project.build()["chat"]
    assert built["details"]["loaded"] and built["size"] < 120e6

    arguments = ["-m", project / "build/chat.gguf", "-p", prompt, "-n", "6", "--temp", "0", "-t", "1", "-no-cnv"]
    done = subprocess.run(["llama-completion", *arguments], stdin=subprocess.DEVNULL, capture_output=True, text=True)
    assert prompt + learnt in done.stdout, done.stdout + done.stderr

    declare(project)
    assert "name its model under 'base'" in project.failure()


def test_a_model_that_llama_cpp_cannot_load_fails(project, smol, programs):
    config = save_tiny(project, smol).config
    config.num_hidden_layers = 2
    config.save_pretrained(project / "model")
    declare(project)
    assert "llama.cpp cannot run the converted model" in (error := project.failure())
    assert "blk.1." in error.splitlines()[0]
    assert not list((project / "build").iterdir())


def test_missing_programs_are_said_and_the_converter_is_an_input(project, smol, monkeypatch):
    monkeypatch.setenv("PATH", str(project / "nothing"))
    model = save_tiny(project, smol)
    declare(project, source="llama.cpp")
    assert "llama.cpp has no convert_hf_to_gguf.py" in project.failure()
    shutil.copytree(LLAMA / "source", project / "llama.cpp")
    declare(project, ", quantize: q4_k_m", "llama.cpp")
    assert "q4_k_m needs llama-quantize" in project.failure()

    declare(project, ", quantize: f32", "llama.cpp")
    assert "was not checked: llama-bench is neither" in project.build()["chat"]["notices"][0]
    file = gguf.GGUFReader(project / "build/chat.gguf")
    (stored,) = (tensor.data for tensor in file.tensors if tensor.name == "blk.0.ffn_up.weight")
    np.testing.assert_array_equal(stored, model.model.layers[0].mlp.up_proj.weight.detach())
    assert file.fields["general.name"].contents() == "chat"

    assert project.states() == {"chat": "fresh"}
    project.write("llama.cpp/conversion/llama.py", "")
    assert project.targets("status", code=None)["chat"]["reasons"] == ["llama.cpp/conversion/llama.py changed"]
