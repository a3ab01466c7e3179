# No GPUs. Variants are written by transformers in VariantGen's own process. The requests suit small models.
services:
  scoring: {gpus: 0, resources: {requests: {memory: 16Gi, ephemeral-storage: 20Gi}}}
  evaluation: {gpus: 0, resources: {requests: {memory: 16Gi, ephemeral-storage: 20Gi}}}
  variantgen: {gpus: 0}
  variantqual: {gpus: 0}
workers:
  gpus: 0
  resources: {requests: {memory: 16Gi, ephemeral-storage: 20Gi}}
vllm:
  mode: none
