# yaml-language-server: $schema=../../schemas/ckptbuild.schema.json
# Merges two fine-tunes of one model in several ways, and exports the merge that does best on both of their tasks.
# Needs scikit-learn and safetensors.
#
#     python train.py
#     ckptbuild
#     python evaluate.py build/ship.safetensors test

sources:
  base: runs/upright.safetensors
  mirrored: runs/mirrored.safetensors
  inverted: runs/inverted.safetensors
averages:
  mix:
    from: [mirrored, inverted]
    base: base
    method: ${how}
    weights: ${shares}
    density: 0.7  # for the methods that take it
    matrix:
      how: [task_arithmetic, ties, dare]
      shares: [[0.7, 0.3], [0.5, 0.5], [0.3, 0.7]]
    keep: false
evaluations:
  val:
    from: mix
    run: python evaluate.py ${checkpoint} validation
    needs: digits.npz
exports:
  ship: {from: val, best: {metric: loss, mode: min}, format: safetensors}
