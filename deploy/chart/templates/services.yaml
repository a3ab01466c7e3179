{{- range $name, $service := .Values.services }}
{{- if not $service.runsIn }}
{{- $guests := list }}
{{- range $other, $_ := $.Values.services }}
{{- if eq $name (include "rowsift.host" (list $ $other)) }}{{ $guests = append $guests $other }}{{ end }}
{{- end }}
{{- $launches := and $.Values.workers.enabled (or (has "scoring" $guests) (has "evaluation" $guests) (has "training" $guests)) }}
{{- $sidecar := and (has "variantgen" $guests) (eq $.Values.vllm.mode "sidecar") }}
{{- /* A sidecar takes VariantGen's GPUs, and a host keeps its own for its other guests. */}}
{{- $gpus := ternary 0 (int $service.gpus) (and $sidecar (eq $name "variantgen")) }}
---
apiVersion: apps/v1
kind: Deployment
metadata:
  {{- include "rowsift.metadata" (list $ $name) | nindent 2 }}
spec:
  replicas: {{ $service.replicas }}
  selector:
    matchLabels:
      {{- include "rowsift.selector" (list $ $name) | nindent 6 }}
  strategy:
    {{- /* There may be no spare GPU on which to start the new pod first. */}}
    rollingUpdate: {{ ternary "{maxSurge: 0, maxUnavailable: 1}" "{maxSurge: 1, maxUnavailable: 0}" (or $sidecar (gt $gpus 0)) }}
  template:
    metadata:
      labels:
        {{- include "rowsift.selector" (list $ $name) | nindent 8 }}
      annotations:
        checksum/settings: {{ list (include (print $.Template.BasePath "/settings.yaml") $) $.Values.store $.Values.auth $.Values.hub | toJson | sha256sum }}
        prometheus.io/scrape: "true"
        prometheus.io/port: "9340"
    spec:
      {{- include "rowsift.pod" (list $ $service (ternary "launcher" "service" $launches)) | nindent 6 }}
      {{- if $sidecar }}
      {{- /* As an init container that keeps running, it outlives VariantGen's last round when the pod stops. */}}
      initContainers:
        - name: vllm
          restartPolicy: Always
          command: [vllm, serve, {{ quote $.Values.vllm.model }}, --host=127.0.0.1, --port=8000, --enable-lora, --generation-config=vllm]
          args: {{ append $.Values.vllm.args (printf "--revision=%s" ($.Values.vllm.revision | default "main")) | toJson }}
          {{- include "rowsift.container" (list $ $.Values.vllm.resources $.Values.services.variantgen.gpus) | nindent 10 }}
          envFrom: {{ toJson $.Values.envFrom }}
          env:
            - {name: VLLM_ALLOW_RUNTIME_LORA_UPDATING, value: "1"}
            - {name: VLLM_NO_USAGE_STATS, value: "1"}
            - {name: VLLM_HOST_IP, value: 127.0.0.1}
            {{- include "rowsift.modelEnv" (list $ $.Values.services.variantgen.gpus) | nindent 12 }}
          {{- /* It has half an hour to download, load and compile its model. */}}
          startupProbe: {exec: {{ include "rowsift.vllmProbe" "ready" }}, periodSeconds: 10, timeoutSeconds: 10, failureThreshold: 180}
          readinessProbe: {exec: {{ include "rowsift.vllmProbe" "ready" }}, periodSeconds: 30, timeoutSeconds: 20, failureThreshold: 3}
          {{- /* Its one token may have to wait behind a job's requests. */}}
          livenessProbe: {exec: {{ include "rowsift.vllmProbe" "alive" }}, periodSeconds: 60, timeoutSeconds: 60, failureThreshold: 5}
      {{- end }}
      containers:
        - name: rowsift
          command: [rowsift, serve, --json, "--listen=0.0.0.0:7340"]
          args: {{ toJson $guests }}
          {{- include "rowsift.container" (list $ $service.resources $gpus) | nindent 10 }}
          ports:
            - {name: grpc, containerPort: 7340}
            - {name: metrics, containerPort: 9340}
          envFrom: {{ include "rowsift.envFrom" $ }}
          env:
            - {name: ROWSIFT_METRICS, value: "0.0.0.0:9340"}
            {{- include "rowsift.env" (list $ $gpus) | nindent 12 }}
            {{- if $sidecar }}
            - {name: ROWSIFT_VLLM_URL, value: "http://127.0.0.1:8000/v1"}
            - {name: ROWSIFT_VLLM_REVISION, value: {{ quote $.Values.vllm.revision }}}
            {{- else if and (has "variantgen" $guests) (eq $.Values.vllm.mode "none") }}
            - {name: ROWSIFT_BACKEND, value: transformers}
            {{- end }}
            {{- if has "variantqual" $guests }}
            {{- /* Its own, which still answers while the pod drains. */}}
            - {name: ROWSIFT_VARIANTQUAL, value: ""}
            {{- end }}
            {{- if has "artifacts" $guests }}
            - name: ROWSIFT_RUN_JOB
              value: {{ include "rowsift.runJob" $ | fromYaml | toJson | quote }}
            {{- end }}
            {{- if $launches }}
            - {name: ROWSIFT_POD, valueFrom: {fieldRef: {fieldPath: metadata.name}}}
            - {name: ROWSIFT_POD_UID, valueFrom: {fieldRef: {fieldPath: metadata.uid}}}
            - {name: ROWSIFT_NAMESPACE, valueFrom: {fieldRef: {fieldPath: metadata.namespace}}}
            {{- if and $.Values.workers.gpus $.Values.workers.gpuMemoryGB }}
            - {name: ROWSIFT_WORKER_GPU_GB, value: {{ include "rowsift.text" $.Values.workers.gpuMemoryGB }}}
            {{- end }}
            {{- /* Here and not in a ConfigMap, so that during an upgrade a service starts workers of its own version. */}}
            - name: ROWSIFT_WORKER_POD
              value: {{ include "rowsift.workerPod" $ | fromYaml | toJson | quote }}
            {{- end }}
          startupProbe: {grpc: {port: 7340, service: liveness}, periodSeconds: 2, timeoutSeconds: 5, failureThreshold: 150}
          readinessProbe: {grpc: {port: 7340}, periodSeconds: 5, timeoutSeconds: 10, failureThreshold: 6}
          {{- /* Loading a large model can hold Python's lock for a while. */}}
          livenessProbe: {grpc: {port: 7340, service: liveness}, periodSeconds: 30, timeoutSeconds: 20, failureThreshold: 10}
          {{- /* Calls keep coming until every node has heard that the pod is going. */}}
          lifecycle: {preStop: {sleep: {seconds: 3}}}
---
apiVersion: v1
kind: Service
metadata:
  {{- include "rowsift.metadata" (list $ $name) | nindent 2 }}
spec:
  selector:
    {{- include "rowsift.selector" (list $ $name) | nindent 4 }}
  ports:
    - {name: grpc, port: 7340, targetPort: grpc}
---
apiVersion: policy/v1
kind: PodDisruptionBudget
metadata:
  {{- include "rowsift.metadata" (list $ $name) | nindent 2 }}
spec:
  maxUnavailable: 1
  unhealthyPodEvictionPolicy: AlwaysAllow
  selector:
    matchLabels:
      {{- include "rowsift.selector" (list $ $name) | nindent 6 }}
{{- end }}
{{- end }}
