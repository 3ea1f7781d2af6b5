// Runs a graph model in the TF.js that Node finds from the working folder: node tfjs_predict.cjs REQUEST RESULT
// The request is {model, outputs, trials}; a trial maps input names to {dtype, shape, values}.
// The result is {absent: true}, {error}, or {predictions}: for each trial, a {shape, values} for each output.

const fs = require("node:fs");
const path = require("node:path");

async function predict(request) {
  let tf;
  try {
    tf = require(require.resolve("@tensorflow/tfjs", { paths: [process.cwd()] }));
  } catch (error) {
    if (error.code === "MODULE_NOT_FOUND") return { absent: true };
    throw error;
  }
  const read = (name) => fs.readFileSync(path.join(request.model, name));
  const artifacts = await tf.io.getModelArtifactsForJSON(JSON.parse(read("model.json")), async (groups) => [
    groups.flatMap((group) => group.weights),
    groups.flatMap((group) => group.paths).map((name) => new Uint8Array(read(name)).buffer),
  ]);
  const model = await tf.loadGraphModel(tf.io.fromMemory(artifacts));
  const predictions = [];
  for (const trial of request.trials) {
    const inputs = Object.entries(trial).map(([name, x]) => [name, tf.tensor(x.values, x.shape, x.dtype)]);
    const outputs = [await model.executeAsync(Object.fromEntries(inputs), request.outputs)].flat();
    // As text, because JSON has no NaN.
    predictions.push(outputs.map((y) => ({ shape: y.shape, values: Array.from(y.dataSync(), String) })));
  }
  return { predictions };
}

const [request, result] = process.argv.slice(2);
predict(JSON.parse(fs.readFileSync(request)))
  .catch((error) => (console.error(error), { error: String(error.message ?? error) }))
  .then((answer) => fs.writeFileSync(result, JSON.stringify(answer)));
