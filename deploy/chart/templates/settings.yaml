apiVersion: v1
kind: ConfigMap
metadata:
  {{- include "rowsift.metadata" (list . "settings") | nindent 2 }}
data:
  ROWSIFT_STORE: {{ quote .Values.store.url }}
  ROWSIFT_VARIANTQUAL: {{ include "rowsift.name" . }}-{{ include "rowsift.host" (list . "variantqual") }}.{{ .Release.Namespace }}.svc:7340
  ROWSIFT_LOG_FORMAT: json
  ROWSIFT_DRAIN_SECONDS: {{ quote .Values.drainSeconds }}
  ROWSIFT_PENDING_SECONDS: {{ quote .Values.workers.pendingSeconds }}
  ROWSIFT_MAX_UPLOAD_GB: {{ quote .Values.limits.uploadGB }}
  ROWSIFT_MAX_ROW_MB: {{ quote .Values.limits.rowMB }}
  ROWSIFT_MAX_NESTING: {{ quote .Values.limits.nesting }}
  ROWSIFT_MAX_EXPANSION: {{ quote .Values.limits.expansion }}
  ROWSIFT_MAX_JOBS: {{ quote .Values.limits.jobs }}
  ROWSIFT_MAX_WORKERS: {{ quote .Values.limits.workers }}
  AWS_REGION: {{ quote .Values.store.region }}
  AWS_EC2_METADATA_DISABLED: "true"
  {{- with .Values.store.endpoint }}
  AWS_ENDPOINT_URL: {{ quote . }}
  {{- end }}
