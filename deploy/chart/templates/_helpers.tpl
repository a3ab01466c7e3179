{{/* Short enough for any suffix to fit in 63 characters. */}}
{{- define "rowsift.name" -}}
{{- (contains "rowsift" .Release.Name | ternary .Release.Name (printf "%s-rowsift" .Release.Name)) | trunc 50 | trimSuffix "-" -}}
{{- end -}}

{{- define "rowsift.release" -}}
app.kubernetes.io/name: rowsift
app.kubernetes.io/instance: {{ .Release.Name | quote }}
{{- end -}}

{{/* These take (list $ COMPONENT). */}}
{{- define "rowsift.selector" -}}
{{ include "rowsift.release" (first .) }}
app.kubernetes.io/component: {{ last . }}
{{- end -}}

{{- define "rowsift.metadata" -}}
name: {{ include "rowsift.name" (first .) }}-{{ last . }}
namespace: {{ (first .).Release.Namespace }}
labels:
  {{- include "rowsift.selector" . | nindent 2 }}
  app.kubernetes.io/version: {{ (first .).Chart.AppVersion | quote }}
  app.kubernetes.io/managed-by: {{ (first .).Release.Service }}
{{- end -}}

{{/* The Deployment that runs a service. */}}
{{- define "rowsift.host" -}}
{{- $services := (first .).Values.services -}}
{{- $host := (index $services (last .)).runsIn | default (last .) -}}
{{- if (index $services $host).runsIn -}}
{{- fail (printf "services.%s.runsIn is %s, which has no Deployment of its own. Name one that has." (last .) $host) -}}
{{- end -}}
{{- $host -}}
{{- end -}}

{{/* A value as a variable's text. Helm reads numbers as floats, and would write a million as 1e+06. */}}
{{- define "rowsift.text" -}}
{{ kindIs "string" . | ternary . (toJson .) | quote }}
{{- end -}}

{{- define "rowsift.image" -}}
{{ .Values.image.repository }}:{{ .Values.image.tag | default .Chart.AppVersion }}
{{- end -}}

{{- define "rowsift.podSecurity" -}}
runAsNonRoot: true
runAsUser: {{ . }}
runAsGroup: {{ . }}
fsGroup: {{ . }}
fsGroupChangePolicy: OnRootMismatch
seccompProfile: {type: RuntimeDefault}
{{- end -}}

{{- define "rowsift.containerSecurity" -}}
allowPrivilegeEscalation: false
readOnlyRootFilesystem: true
capabilities: {drop: [ALL]}
{{- end -}}

{{/* What the pods of services and of workers share. It takes (list $ SETTINGS ACCOUNT). */}}
{{- define "rowsift.pod" -}}
{{- $ := index . 0 -}}
{{- $settings := index . 1 -}}
serviceAccountName: {{ include "rowsift.name" $ }}-{{ index . 2 }}
automountServiceAccountToken: {{ eq (index . 2) "launcher" }}
{{- /* They would set variables such as ROWSIFT_VARIANTQUAL_PORT. */}}
enableServiceLinks: false
terminationGracePeriodSeconds: {{ add $.Values.drainSeconds 15 }}
securityContext:
  {{- include "rowsift.podSecurity" 10001 | nindent 2 }}
imagePullSecrets: {{ toJson $.Values.imagePullSecrets }}
{{- with pick $settings "nodeSelector" "tolerations" "affinity" "priorityClassName" "runtimeClassName" }}
{{ toYaml . }}
{{- end }}
volumes:
  - name: cache
    {{- if or $.Values.cache.shared $.Values.cache.existingClaim }}
    persistentVolumeClaim:
      claimName: {{ $.Values.cache.existingClaim | default (printf "%s-cache" (include "rowsift.name" $)) }}
    {{- else }}
    emptyDir: {sizeLimit: {{ $.Values.cache.size }}}
    {{- end }}
  - name: tmp
    emptyDir: {}
  {{- /* NCCL and vLLM need more than a container's 64 MB. */}}
  - name: shm
    emptyDir: {medium: Memory}
{{- end -}}

{{/* What their containers share. It takes (list $ RESOURCES GPUS). */}}
{{- define "rowsift.container" -}}
{{- $ := index . 0 -}}
{{- $resources := deepCopy (index . 1) -}}
{{- if index . 2 -}}
{{- $_ := set $resources "limits" (set ($resources.limits | default dict) $.Values.gpuResource (index . 2 | toString)) -}}
{{- end -}}
{{- /* Kubernetes places a pod by its requests, and not by an emptyDir's size. A full disk then evicts it. */ -}}
{{- $requests := $resources.requests | default dict -}}
{{- if not (or (hasKey $requests "ephemeral-storage") (hasKey ($resources.limits | default dict) "ephemeral-storage")) -}}
{{- $disk := or $.Values.cache.shared $.Values.cache.existingClaim | empty | ternary $.Values.cache.size "5Gi" -}}
{{- $_ := set $resources "requests" (set $requests "ephemeral-storage" $disk) -}}
{{- end -}}
image: {{ include "rowsift.image" $ | quote }}
imagePullPolicy: {{ $.Values.image.pullPolicy }}
resources: {{ toJson $resources }}
terminationMessagePolicy: FallbackToLogsOnError
securityContext:
  {{- include "rowsift.containerSecurity" . | nindent 2 }}
volumeMounts:
  - {name: cache, mountPath: /cache}
  - {name: tmp, mountPath: /tmp}
  - {name: shm, mountPath: /dev/shm}
{{- end -}}

{{/* The variables of every container that runs models. It takes (list $ GPUS). */}}
{{- define "rowsift.modelEnv" -}}
{{- $ := first . -}}
- {name: HOME, value: /tmp}
- {name: XDG_CACHE_HOME, value: /cache}
- {name: ROWSIFT_GPUS, value: {{ last . | toString | quote }}}
{{- if not (last .) }}
{{- /* Some container runtimes show every GPU to a container that asks for none. */}}
- {name: CUDA_VISIBLE_DEVICES, value: ""}
{{- end }}
{{- if not (hasKey $.Values.env "OMP_NUM_THREADS") }}
{{- /* torch would start a thread for every core of the node. */}}
- name: OMP_NUM_THREADS
  valueFrom: {resourceFieldRef: {resource: requests.cpu}}
{{- end }}
- name: HF_TOKEN
  valueFrom:
    secretKeyRef:
      name: {{ $.Values.hub.existingSecret | default (printf "%s-secrets" (include "rowsift.name" $)) }}
      key: HF_TOKEN
      optional: {{ not $.Values.hub.existingSecret }}
{{- range $name, $value := (last . | empty | ternary (omit $.Values.env "CUDA_VISIBLE_DEVICES") $.Values.env) }}
- {name: {{ quote $name }}, value: {{ include "rowsift.text" $value }}}
{{- end }}
{{- end -}}

{{/* Those of services and workers. It takes the same. */}}
{{- define "rowsift.env" -}}
{{- $ := first . -}}
{{- $own := printf "%s-secrets" (include "rowsift.name" $) -}}
{{ include "rowsift.modelEnv" . }}
- name: ROWSIFT_TOKEN
  valueFrom: {secretKeyRef: {name: {{ $.Values.auth.existingSecret | default $own }}, key: ROWSIFT_TOKEN}}
{{- if or $.Values.store.existingSecret $.Values.store.accessKeyId }}
{{- range list "AWS_ACCESS_KEY_ID" "AWS_SECRET_ACCESS_KEY" }}
- name: {{ . }}
  valueFrom: {secretKeyRef: {name: {{ $.Values.store.existingSecret | default $own }}, key: {{ . }}}}
{{- end }}
{{- end }}
{{- end -}}

{{- define "rowsift.envFrom" -}}
{{ prepend .Values.envFrom (dict "configMapRef" (dict "name" (printf "%s-settings" (include "rowsift.name" .)))) | toJson }}
{{- end -}}

{{/* A probe of the vLLM sidecar. It takes "ready" or "alive". */}}
{{- define "rowsift.vllmProbe" -}}
{command: [python, -P, -m, rowsift_services.variantgen.sidecar_probe, {{ . }}, "http://127.0.0.1:8000/v1"]}
{{- end -}}

{{/* A service fills in the arguments, and multiplies the resources for torchrun. */}}
{{- define "rowsift.workerPod" -}}
metadata:
  labels:
    {{- include "rowsift.selector" (list . "worker") | nindent 4 }}
spec:
  restartPolicy: Never
  {{- include "rowsift.pod" (list . .Values.workers "service") | nindent 2 }}
  containers:
    - name: worker
      command: [python, -P, -m, rowsift_services.runtime.workers.worker]
      {{- include "rowsift.container" (list . .Values.workers.resources .Values.workers.gpus) | nindent 6 }}
      envFrom: {{ include "rowsift.envFrom" . }}
      env:
        {{- include "rowsift.env" (list . .Values.workers.gpus) | nindent 8 }}
{{- end -}}
