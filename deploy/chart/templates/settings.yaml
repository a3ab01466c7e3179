apiVersion: v1
kind: ConfigMap
metadata:
  {{- include "rowsift.metadata" (list . "settings") | nindent 2 }}
data:
  ROWSIFT_STORE: {{ quote .Values.store.url }}
  ROWSIFT_VARIANTQUAL: {{ include "rowsift.name" . }}-{{ include "rowsift.host" (list . "variantqual") }}.{{ .Release.Namespace }}.svc:7340
  ROWSIFT_LOG_FORMAT: json
  ROWSIFT_DRAIN_SECONDS: {{ include "rowsift.text" .Values.drainSeconds }}
  ROWSIFT_PENDING_SECONDS: {{ include "rowsift.text" .Values.workers.pendingSeconds }}
  ROWSIFT_MAX_UPLOAD_GB: {{ include "rowsift.text" .Values.limits.uploadGB }}
  ROWSIFT_MAX_ROW_MB: {{ include "rowsift.text" .Values.limits.rowMB }}
  ROWSIFT_MAX_NESTING: {{ include "rowsift.text" .Values.limits.nesting }}
  ROWSIFT_MAX_EXPANSION: {{ include "rowsift.text" .Values.limits.expansion }}
  ROWSIFT_MAX_JOBS: {{ include "rowsift.text" .Values.limits.jobs }}
  ROWSIFT_MAX_WORKERS: {{ include "rowsift.text" .Values.limits.workers }}
  AWS_REGION: {{ quote .Values.store.region }}
  AWS_EC2_METADATA_DISABLED: "true"
  {{- with .Values.store.endpoint }}
  AWS_ENDPOINT_URL: {{ quote . }}
  {{- end }}
