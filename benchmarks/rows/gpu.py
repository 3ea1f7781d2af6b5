"""The rows that need CUDA: ckptbuild on the card, beside itself on the CPU and PyTorch on the card."""

from data import Data

from rows.entrants import GPT2_PT, Entrant, Row, averaging, flag_value, interfaces, script, torch_loop
from rows.means import LARGE_SAFETENSORS
from rows.merges import WEIGHTS


def on_both(work, data, ours, peer):
    on_gpu = ours._replace(command=[*ours.command, "--device", "cuda"])
    peers = [peer, ours._replace(name="ckptbuild on the CPU")]
    return Row(f"{work} on a GPU", data, [on_gpu], peers, limits={}, patience=20)


def ties(model):
    data = Data(model, "bfloat16", "llama", 4)
    base, *tuned = data.paths
    ours = interfaces("average", tuned, "", method="ties", base=base, weights=WEIGHTS, density=0.3)[0]
    command = script("torch_ties.py", "out.safetensors", "cuda", 0.3, flag_value(WEIGHTS), *data.paths)
    return on_both("merge by ties", data, ours, Entrant("torch CUDA loop", command, {}, 1.5, copies=2))


def rows():
    for data, goal in ((GPT2_PT, None), (LARGE_SAFETENSORS, 1.5)):
        yield on_both("mean", data, averaging(), torch_loop(data, goal=goal, device="cuda"))
    yield ties("1.1B")
