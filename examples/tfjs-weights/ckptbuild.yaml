# yaml-language-server: $schema=../../schemas/ckptbuild.schema.json
# TF.js weights from the newest TensorFlow checkpoint, as Magenta's checkpoint_converter.py writes them.
# Needs TensorFlow, for the training only. Adam's slots and global_step are left out unasked.
#
#     python train.py && ckptbuild
#
# In a page: tf.io.loadWeights(await (await fetch("build/full/weights_manifest.json")).json(), "build/full")

sources:
  run: runs

exports:
  full: {from: run, format: tfjs}
  decoder: {from: run, format: tfjs, exclude: ['^encoder/'], quantize: uint8}
