"""The fold that a careful PyTorch user writes: mapped files, and one float32 addmm for each adapted weight.

torch_fold.py OUTPUT BASE ADAPTER
"""

import json
import sys
from pathlib import Path

from safetensors.torch import load_file, save_file

output, base, adapter = sys.argv[1:]
config = json.loads(Path(adapter, "adapter_config.json").read_text())
state, factors = load_file(f"{base}/model.safetensors"), load_file(f"{adapter}/adapter_model.safetensors")
for key, a in factors.items():
    if ".lora_A." in key:
        name, b = key.removeprefix("base_model.model.").replace(".lora_A", ""), factors[key.replace("_A.", "_B.")]
        state[name] = state[name].float().addmm_(b, a, alpha=config["lora_alpha"] / config["r"]).to(state[name].dtype)
save_file(state, output)
