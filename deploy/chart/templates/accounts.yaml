{{- $name := include "rowsift.name" . }}
{{- /* "service" may do nothing in Kubernetes. "launcher" is for the services that start workers. */}}
{{- range ternary (list "service" "launcher") (list "service") .Values.workers.enabled }}
---
apiVersion: v1
kind: ServiceAccount
metadata:
  {{- include "rowsift.metadata" (list $ .) | nindent 2 }}
  annotations: {{ toJson $.Values.serviceAccount.annotations }}
automountServiceAccountToken: false
{{- end }}
{{- if .Values.workers.enabled }}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: Role
metadata:
  {{- include "rowsift.metadata" (list . "launcher") | nindent 2 }}
rules:
  - {apiGroups: [batch], resources: [jobs], verbs: [create, get, deletecollection]}
  # To say why a worker waits or has died.
  - {apiGroups: [""], resources: [pods, events], verbs: [list]}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: RoleBinding
metadata:
  {{- include "rowsift.metadata" (list . "launcher") | nindent 2 }}
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: Role, name: {{ $name }}-launcher}
subjects:
  - {kind: ServiceAccount, name: {{ $name }}-launcher, namespace: {{ .Release.Namespace }}}
{{- end }}
