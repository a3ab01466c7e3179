{{- $name := include "rowsift.name" . }}
{{- /* Pods would only wait or crash. A Secret that is not there yet may be on its way from an operator. */}}
{{- range $part, $keys := dict "store" (list "AWS_ACCESS_KEY_ID" "AWS_SECRET_ACCESS_KEY") "auth" (list "ROWSIFT_TOKEN") "hub" (list "HF_TOKEN") }}
{{- $given := (index $.Values $part).existingSecret }}
{{- with $found := and $given (lookup "v1" "Secret" $.Release.Namespace $given) }}
{{- range $keys }}
{{- if not (dig "data" . "" $found) }}
{{- fail (printf "%s.existingSecret names the Secret %s, whose %s is missing or empty. Give it a value." $part $given .) }}
{{- end }}
{{- end }}
{{- end }}
{{- end }}
{{- $stored := (lookup "v1" "Secret" .Release.Namespace (printf "%s-secrets" $name)).data | default dict }}
apiVersion: v1
kind: Secret
metadata:
  {{- include "rowsift.metadata" (list . "secrets") | nindent 2 }}
data:
  {{- if not .Values.auth.existingSecret }}
  ROWSIFT_TOKEN: {{ .Values.auth.token | b64enc | default $stored.ROWSIFT_TOKEN | default (randAlphaNum 40 | b64enc) }}
  {{- end }}
  {{- with .Values.store.accessKeyId }}
  AWS_ACCESS_KEY_ID: {{ b64enc . }}
  AWS_SECRET_ACCESS_KEY: {{ required "store.accessKeyId needs store.secretAccessKey." $.Values.store.secretAccessKey | b64enc }}
  {{- end }}
  {{- with .Values.hub.token }}
  HF_TOKEN: {{ b64enc . }}
  {{- end }}
{{- if and .Values.gateway.tls.enabled (not .Values.gateway.tls.existingSecret) }}
{{- $service := printf "%s-gateway" $name }}
{{- $hosts := concat (list "localhost" "127.0.0.1" $service (printf "%s.%s.svc" $service .Release.Namespace)) .Values.gateway.tls.hosts }}
{{- $old := lookup "v1" "Secret" .Release.Namespace (printf "%s-tls" $name) }}
---
apiVersion: v1
kind: Secret
type: kubernetes.io/tls
metadata:
  {{- include "rowsift.metadata" (list . "tls") | nindent 2 }}
  annotations:
    rowsift/hosts: {{ join "," $hosts | quote }}
data:
  {{- if eq (dig "metadata" "annotations" "rowsift/hosts" "" $old) (join "," $hosts) }}
  {{- toYaml $old.data | nindent 2 }}
  {{- else }}
  {{- $addresses := list }}
  {{- $names := list }}
  {{- range $hosts }}
  {{- if regexMatch "^[0-9.]+$|:" . }}{{ $addresses = append $addresses . }}{{ else }}{{ $names = append $names . }}{{ end }}
  {{- end }}
  {{- $made := genSelfSignedCert $service $addresses $names 3650 }}
  tls.crt: {{ b64enc $made.Cert }}
  tls.key: {{ b64enc $made.Key }}
  {{- end }}
{{- end }}
