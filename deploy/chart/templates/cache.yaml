{{- if and .Values.cache.shared (not .Values.cache.existingClaim) }}
apiVersion: v1
kind: PersistentVolumeClaim
metadata:
  {{- include "rowsift.metadata" (list . "cache") | nindent 2 }}
spec:
  accessModes: [ReadWriteMany]
  resources: {requests: {storage: {{ .Values.cache.size }}}}
  {{- with .Values.cache.storageClassName }}
  storageClassName: {{ quote . }}
  {{- end }}
{{- end }}
