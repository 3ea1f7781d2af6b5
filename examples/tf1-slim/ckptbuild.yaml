# yaml-language-server: $schema=../../schemas/ckptbuild.schema.json
# A TF1 checkpoint cut down to its trainable and model variables, as tensorpack's dump-model-params.py does.
# Needs TensorFlow, for the training and for the target with `graph`.
#
#     python train.py && ckptbuild

sources:
  run: runs

exports:
  # The .meta beside the checkpoint lists the variables...
  params: {from: run, format: npz, variables: model}
  trainable: {from: run, format: npy, variables: trainable}
  # ...or a function builds the graph.
  slim: {from: run, format: tf_checkpoint, graph: 'model.py:build_graph'}
