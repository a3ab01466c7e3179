{{- define "rowsift.nginx" -}}
{{- $name := include "rowsift.name" . -}}
{{- $routes := dict "ArtifactService" "artifacts" "JobService" "artifacts" "ScoringService" "scoring" "SelectionService" "selection" "TrainingService" "training" "EvaluationService" "evaluation" "VariantGenService" "variantgen" "VariantQualService" "variantqual" -}}
daemon off;
pid /tmp/nginx.pid;
error_log stderr error;
worker_processes 2;
events { worker_connections 4096; }

http {
  access_log off;
  {{- range list "client_body" "proxy" "fastcgi" "uwsgi" "scgi" }}
  {{ . }}_temp_path /tmp/{{ . }};
  {{- end }}

  # No connection is kept open, so Kubernetes picks a replica for every call.
  {{- range $service, $_ := .Values.services }}
  upstream {{ $service }} { server {{ $name }}-{{ include "rowsift.host" (list $ $service) }}.{{ $.Release.Namespace }}.svc:7340; }
  {{- end }}

  # Health, reflection and diagnosis exist in every service, so a header says which is meant.
  map $http_rowsift_service $named {
    default artifacts;
    {{- range $service, $_ := .Values.services }}
    {{ $service }} {{ $service }};
    {{- end }}
  }

  server {
    listen 0.0.0.0:7340{{ if .Values.gateway.tls.enabled }} ssl{{ end }};
    http2 on;
    server_tokens off;
    {{- if .Values.gateway.tls.enabled }}
    ssl_certificate /etc/rowsift-tls/tls.crt;
    ssl_certificate_key /etc/rowsift-tls/tls.key;
    ssl_protocols TLSv1.2 TLSv1.3;
    {{- end }}
    # The services have their own limit, and say what it is.
    client_max_body_size 0;
    client_body_buffer_size 1m;
    keepalive_requests 1000000;
    http2_max_concurrent_streams 1024;
    # An error's text travels in the headers.
    grpc_buffer_size 64k;
    grpc_connect_timeout 5s;
    # A large file is checked before its first byte is sent.
    grpc_read_timeout 1h;
    grpc_send_timeout 1h;
    {{- range $api, $service := $routes }}
    location /rowsift.v1.{{ $api }}/ { grpc_pass grpc://{{ $service }}; }
    {{- end }}
    location / { grpc_pass grpc://$named; }
  }
}
{{- end -}}
