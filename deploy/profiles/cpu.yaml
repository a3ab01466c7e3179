# No GPUs. Variants are written by transformers in VariantGen's own process.
services:
  scoring: {gpus: 0}
  evaluation: {gpus: 0}
  variantgen: {gpus: 0}
  variantqual: {gpus: 0}
workers:
  gpus: 0
vllm:
  mode: none
