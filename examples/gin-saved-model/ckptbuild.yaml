# yaml-language-server: $schema=../../schemas/ckptbuild.schema.json
# A chain: average a run, make a SavedModel through gin as FILM's build_saved_model_cli.py does, and convert that
# to a TF.js model. `saved` needs the tensorflow extra, and `web` tensorflowjs too (see docs/scripts.md).
#
#     python train.py && ckptbuild
#
# Edit model.py or configs/model.gin, and `saved` is built again, but not `last3`.

vars: {base_folder: runs, label: demo}

sources:
  run: ${base_folder}/${label}/train

averages:
  last3: {from: run, last: 3}

exports:
  saved: {from: last3, format: saved_model, model: 'model.py:create_model', gin: configs/train.gin}
  web: {from: saved, format: tfjs_model}
