# yaml-language-server: $schema=../../schemas/ckptbuild.schema.json
# An average whose BatchNorm statistics are estimated again, from the training data. Needs PyTorch.
#
#     python train.py && ckptbuild

sources:
  run: runs/*.pt

averages:
  swa: {from: run, last: 4}

commands:
  calibrated:
    run: python update_bn.py ${swa} data/points.pt ${output}
    needs: data/points.pt
    output: build/calibrated.pt

exports:
  weights: {from: calibrated, format: safetensors}
