"""All that runs an algorithm. Each folder imports only those above it, which `make lint` checks.

devices     where arrays live and how programs are compiled
storage     files, checkpoints and a run's workdir
loop        the one loop that trains a population of any learner
policy      a trained policy or reward, in the user's units
interact    policies in environments: evaluation, logs and fresh experience
dynamics    fitted models of the environment
suite       the built-in benchmark logs
training    `train` and `finetune`
ope         off-policy evaluation
export      policies as ONNX and StableHLO files
report      HTML reports
selection   `select`
"""
