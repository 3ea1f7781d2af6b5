# yaml-language-server: $schema=../../schemas/ckptbuild.schema.json
# The mean of every TF2 checkpoint in a folder. Needs TensorFlow, for the training only.
#
#     python train.py && ckptbuild
#
# The code that restores a checkpoint restores the average:
#
#     tf.train.Checkpoint(model=create_model()).restore(tf.train.latest_checkpoint("build/mean"))

sources:
  run: runs

averages:
  mean: {from: run}
