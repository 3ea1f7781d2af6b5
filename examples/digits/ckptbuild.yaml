# yaml-language-server: $schema=../../schemas/ckptbuild.schema.json
# Scores each checkpoint and each mean of three while the trainer runs, and exports the best of them all.
# Needs scikit-learn and safetensors.
#
#     python data.py
#     ckptbuild watch &
#     python train.py
#     kill %1; wait; ckptbuild -v
#     python evaluate.py build/ship.safetensors test

sources:
  run: runs
averages:
  mean3: {from: run, last: 3, sliding: true, keep: false}
evaluations:
  val:
    from: [run, mean3]
    run: python evaluate.py ${checkpoint} validation
    needs: digits.npz
exports:
  ship: {from: val, best: {metric: loss, mode: min}, format: safetensors}
