vars: {title: the model's card}
sources:
  run: ${env.RUN}
  plain: run
averages:
  mean: {from: run, last: 2}
  best: {from: run, best: {metric: loss, mode: min}}
  swa: {from: run, running: true}
  ema: {from: plain, running: true, method: ema, decay: 0.5}
  soup: {from: plain, method: greedy, mode: min, evaluate: 'bash score.sh ${checkpoint}', needs: score.sh}
exports:
  small: {from: best, format: npz, dtype: float16}
  web: {from: mean, format: tfjs}
commands:
  card: {run: 'bash card.sh ${title} ${mean} > ${output}', needs: card.sh}
  bundle: {run: 'mkdir ${output}; cp ${small} card.sh ${output}; chmod +x ${output}/card.sh', needs: card.sh}
