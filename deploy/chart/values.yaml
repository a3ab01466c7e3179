# Built from deploy/Dockerfile.
image:
  repository: rowsift
  # Default: the chart's appVersion.
  tag: ""
  pullPolicy: IfNotPresent
imagePullSecrets: []

store:
  # The bucket must exist.
  url: s3://rowsift
  # Empty for Amazon S3.
  endpoint: ""
  region: us-east-1
  accessKeyId: ""
  secretAccessKey: ""
  # A Secret with AWS_ACCESS_KEY_ID and AWS_SECRET_ACCESS_KEY, instead of those two.
  existingSecret: ""

auth:
  # Default: one that is made at installation, and kept on upgrades.
  token: ""
  # A Secret with ROWSIFT_TOKEN.
  existingSecret: ""

hub:
  # For gated models.
  token: ""
  # A Secret with HF_TOKEN.
  existingSecret: ""

gateway:
  image: nginx:1.29-alpine
  replicas: 2
  service:
    type: ClusterIP
    port: 7340
    annotations: {}
  tls:
    enabled: true
    # A kubernetes.io/tls Secret. Default: a self-signed certificate that is kept on upgrades.
    existingSecret: ""
    # Names and addresses for that certificate, beside localhost and the Service's own. With existingSecret, give one
    # name that its certificate has, for the Jobs of `--print-job` to check.
    hosts: []
  resources:
    requests: {cpu: 100m, memory: 64Mi, ephemeral-storage: 100Mi}
    limits: {memory: 256Mi}

# A Deployment for each. With `runsIn: SERVICE`, a service is part of that one's process instead. Each also takes
# nodeSelector, tolerations, affinity, priorityClassName and runtimeClassName. The memory suits models of 8B parameters.
# A pod whose requests have no ephemeral-storage asks for the whole of cache.size.
services:
  artifacts:
    replicas: 2
    gpus: 0
    resources:
      requests: {cpu: "1", memory: 2Gi, ephemeral-storage: 20Gi}
      limits: {memory: 4Gi}
  selection:
    replicas: 1
    gpus: 0
    resources:
      requests: {cpu: "1", memory: 2Gi, ephemeral-storage: 20Gi}
      limits: {memory: 8Gi}
  # It only starts and watches Jobs.
  training:
    replicas: 1
    gpus: 0
    resources:
      requests: {cpu: 250m, memory: 1Gi, ephemeral-storage: 20Gi}
      limits: {memory: 2Gi}
  scoring:
    replicas: 1
    gpus: 1
    resources:
      requests: {cpu: "4", memory: 32Gi}
      limits: {memory: 96Gi}
  evaluation:
    replicas: 1
    gpus: 1
    resources:
      requests: {cpu: "4", memory: 32Gi}
      limits: {memory: 96Gi}
  # With a sidecar, the GPUs go to that.
  variantgen:
    replicas: 1
    gpus: 1
    resources:
      requests: {cpu: "1", memory: 4Gi, ephemeral-storage: 20Gi}
      limits: {memory: 48Gi}
  variantqual:
    replicas: 1
    gpus: 1
    resources:
      requests: {cpu: "2", memory: 8Gi, ephemeral-storage: 20Gi}
      limits: {memory: 48Gi}

# The pods of Jobs: every training run, and every pass with --workers above 1. The figures are for one worker, and a
# training pod has them once for each, but for its disk. It takes the same placement keys as a service.
workers:
  # When false, they are processes in the service's own pod.
  enabled: true
  gpus: 1
  # The memory of a worker's GPU in GB, such as 80. With it, a job that cannot fit is refused before any pod starts, and
  # can be given a precision that fits. Default: only the worker finds out.
  gpuMemoryGB: 0
  resources:
    requests: {cpu: "4", memory: 32Gi}
    limits: {memory: 96Gi}
  # A job fails when none of its workers has run for this long.
  pendingSeconds: 3600

# The Jobs that `--print-job` prints. Each is a client that runs one recipe, and needs no GPU. It takes the same
# placement keys as a service.
runs:
  # By default the Jobs go into this release's namespace, where whoever may create one can read all its Secrets. Name a
  # Secret here to have users create them in namespaces of their own. Each such namespace then needs that Secret, with
  # ROWSIFT_TOKEN, and with the gateway's tls.crt unless a public authority signed it.
  existingSecret: ""
  # How often a run that fails is started again. A mistake in its settings or inputs is never retried.
  retries: 6
  resources:
    requests: {cpu: 250m, memory: 1Gi, ephemeral-storage: 10Gi}
    limits: {memory: 8Gi}

vllm:
  # sidecar: always up, for generators on the base model below. onDemand: started in VariantGen's container for any
  # base model. none: transformers.
  mode: sidecar
  # The default is `augment`'s. For `sage train`, give its preset's: HuggingFaceTB/SmolLM2-135M-Instruct, or
  # Qwen/Qwen3-0.6B with `--preset paper`.
  model: HuggingFaceTB/SmolLM2-360M-Instruct
  # A commit of that model. When it is set, a generator on any other commit is refused. Default: the latest.
  revision: ""
  args: [--max-model-len=4096, --max-lora-rank=64]
  resources:
    requests: {cpu: "2", memory: 8Gi, ephemeral-storage: 5Gi}
    limits: {memory: 24Gi}

gpuResource: nvidia.com/gpu

# Hub models, copies of stored files, and work in hand. By default each pod has its own, which starts empty
# and lies on the node's disk.
cache:
  # One ReadWriteMany claim for all pods, so that a model is downloaded once.
  shared: false
  size: 200Gi
  storageClassName: ""
  # A claim of your own, instead.
  existingClaim: ""

limits:
  uploadGB: 100
  rowMB: 16
  nesting: 64
  expansion: 500
  jobs: 64
  workers: 16

# How long a pod that is told to stop may take to finish a shard or to save a checkpoint.
drainSeconds: 60

# More variables for services, workers and vLLM, as NAME: VALUE; and sources of more, as in a container's envFrom.
env: {}
envFrom: []

serviceAccount:
  # Such as a cloud role for S3, in place of keys.
  annotations: {}

networkPolicy:
  enabled: true
  # Peers that may reach the gateway, beside this namespace's own runs. Default: any.
  clientsFrom: []
  # Peers that may read metrics. Default: pods in any namespace.
  metricsFrom:
    - namespaceSelector: {}
  # Rules for what services and workers may reach beside DNS and each other. Default: anything.
  egress: []
