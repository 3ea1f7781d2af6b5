# yaml-language-server: $schema=schemas/ckptbuild.schema.json
# A real build over the tiny checkpoints in examples/run/. `python examples/train.py` saves one more.

sources:
  run: examples/run

averages:
  last4: {from: run, last: 4}
  ema: {from: run, method: ema, decay: 0.7}
  first3: {from: run, steps: {max: 6000}}

exports:
  small: {from: last4, format: torch, dtype: bfloat16}
  web: {from: last4, format: tfjs, quantize: uint8}
