"""TF.js in Node, as the judge of what is exported for it."""

import json
import shutil
import subprocess
from pathlib import Path

import numpy as np
import pytest

TESTS = Path(__file__).parent
NODE_PATH = str(TESTS / "node_modules")
HAS_TFJS = bool(shutil.which("node")) and (TESTS / "node_modules/@tensorflow/tfjs").exists()

PREDICT = """
const fs = require("fs"), tf = require("@tensorflow/tfjs"), [folder, input] = process.argv.slice(1);
const fetchFunc = async (path) => new Response(fs.readFileSync(path));
tf.loadGraphModel(tf.io.http(`${folder}/model.json`, { fetchFunc }))
  .then((model) => model.executeAsync(tf.tensor(JSON.parse(input))))
  .then((output) => console.log(JSON.stringify(output.arraySync())));
"""

LOAD = """
const fs = require("fs"), tf = require("@tensorflow/tfjs"), folder = process.argv[1];
const read = (name) => fs.readFileSync(`${folder}/${name}`);
const load = tf.io.weightsLoaderFactory(async (names) => names.map((name) => new Uint8Array(read(name)).buffer));
load(JSON.parse(read("weights_manifest.json")), "").then((weights) => console.log(JSON.stringify(
  Object.entries(weights).map(([name, x]) => [name, x.dtype, x.shape, Buffer.from(x.dataSync().buffer).toString("hex")])
)));
"""


def run_in_node(script, *arguments):
    if not HAS_TFJS:
        pytest.skip("needs Node; then run scripts/setup-tfjs")
    return json.loads(subprocess.check_output(["node", "-e", script, *arguments], cwd=TESTS))


def predict_in_node(folder, inputs):
    return run_in_node(PREDICT, folder, json.dumps(inputs.tolist()))


def load_in_node(folder):
    listed = run_in_node(LOAD, folder)
    return {name: np.frombuffer(bytes.fromhex(data), dtype).reshape(shape) for name, dtype, shape, data in listed}
