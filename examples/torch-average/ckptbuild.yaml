# yaml-language-server: $schema=../../schemas/ckptbuild.schema.json
# The mean and the exponential average of a PyTorch run, as Graphcore's weight_avg.py takes them.
# Needs PyTorch, for the training only.
#
#     python train.py && ckptbuild
#     ckptbuild --set n=8

vars: {n: 4}

sources:
  run: runs/*.pt

averages:
  mean:
    from: run
    last: ${n}
    at_least: 1                   # a shorter run is averaged whole
    copy: ['running_(mean|var)$'] # the buffers are the newest's
    optimizer: drop
  exponential:
    from: run
    method: ema
    decay: 0.9
    debias: false                 # the classic recurrence, which starts from the oldest
    copy: ['running_(mean|var)$']
    optimizer: drop
    dtype: float16

exports:
  # With no `args` in it, this one passes torch.load's default, weights_only=True.
  weights: {from: mean, format: torch}
