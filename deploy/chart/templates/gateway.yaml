{{- $name := include "rowsift.name" . }}
{{- $self := list . "gateway" }}
apiVersion: v1
kind: ConfigMap
metadata:
  {{- include "rowsift.metadata" $self | nindent 2 }}
data:
  nginx.conf: |
    {{- include "rowsift.nginx" . | nindent 4 }}
---
apiVersion: apps/v1
kind: Deployment
metadata:
  {{- include "rowsift.metadata" $self | nindent 2 }}
spec:
  replicas: {{ .Values.gateway.replicas }}
  selector:
    matchLabels:
      {{- include "rowsift.selector" $self | nindent 6 }}
  strategy:
    rollingUpdate: {maxSurge: 1, maxUnavailable: 0}
  template:
    metadata:
      labels:
        {{- include "rowsift.selector" $self | nindent 8 }}
      annotations:
        checksum/settings: {{ list (include "rowsift.nginx" .) .Values.gateway.tls | toJson | sha256sum }}
    spec:
      automountServiceAccountToken: false
      enableServiceLinks: false
      imagePullSecrets: {{ toJson .Values.imagePullSecrets }}
      securityContext:
        {{- include "rowsift.podSecurity" 101 | nindent 8 }}
      {{- with pick .Values.gateway "nodeSelector" "tolerations" "affinity" "priorityClassName" "runtimeClassName" }}
      {{- toYaml . | nindent 6 }}
      {{- end }}
      containers:
        - name: nginx
          image: {{ quote .Values.gateway.image }}
          command: [nginx, -e, stderr, -c, /etc/rowsift-nginx/nginx.conf]
          ports:
            - {name: grpc, containerPort: 7340}
          resources: {{ toJson .Values.gateway.resources }}
          securityContext:
            {{- include "rowsift.containerSecurity" . | nindent 12 }}
          {{- /* Kubernetes' gRPC probe has no TLS, and would test a service instead of nginx. */}}
          readinessProbe: {tcpSocket: {port: 7340}, periodSeconds: 5}
          livenessProbe: {tcpSocket: {port: 7340}, periodSeconds: 20}
          lifecycle: {preStop: {sleep: {seconds: 3}}}
          volumeMounts:
            - {name: settings, mountPath: /etc/rowsift-nginx, readOnly: true}
            - {name: tmp, mountPath: /tmp}
            {{- if .Values.gateway.tls.enabled }}
            - {name: tls, mountPath: /etc/rowsift-tls, readOnly: true}
            {{- end }}
      volumes:
        - {name: settings, configMap: {name: {{ $name }}-gateway}}
        - {name: tmp, emptyDir: {}}
        {{- if .Values.gateway.tls.enabled }}
        - {name: tls, secret: {secretName: {{ .Values.gateway.tls.existingSecret | default (printf "%s-tls" $name) }}}}
        {{- end }}
---
apiVersion: v1
kind: Service
metadata:
  {{- include "rowsift.metadata" $self | nindent 2 }}
  annotations: {{ toJson .Values.gateway.service.annotations }}
spec:
  type: {{ .Values.gateway.service.type }}
  selector:
    {{- include "rowsift.selector" $self | nindent 4 }}
  ports:
    - {name: grpc, port: {{ .Values.gateway.service.port }}, targetPort: grpc}
---
apiVersion: policy/v1
kind: PodDisruptionBudget
metadata:
  {{- include "rowsift.metadata" $self | nindent 2 }}
spec:
  maxUnavailable: 1
  unhealthyPodEvictionPolicy: AlwaysAllow
  selector:
    matchLabels:
      {{- include "rowsift.selector" $self | nindent 6 }}
