apiVersion: v1
kind: ConfigMap
metadata:
  {{- include "rdmareg.metadata" . | nindent 2 }}
data:
  classes.toml: |
    {{- include "rdmareg.classes" . | nindent 4 }}
  {{- if eq .Values.mode "sidecar" }}
  rdmareg.toml: {{ toJson .Values.daemon.config }}
  {{- end }}
