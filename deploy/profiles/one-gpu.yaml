# One GPU for a whole team. Kubernetes gives a GPU to one pod, so every service that runs a model lives in Scoring's,
# where jobs take turns. Training and vLLM are processes in that pod.
services:
  scoring:
    resources:
      requests: {cpu: "8", memory: 48Gi}
      limits: {memory: 96Gi}
  training: {runsIn: scoring}
  evaluation: {runsIn: scoring}
  variantgen: {runsIn: scoring}
  variantqual: {runsIn: scoring}
workers:
  enabled: false
vllm:
  mode: onDemand
