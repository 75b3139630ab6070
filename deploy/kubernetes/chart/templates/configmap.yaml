apiVersion: v1
kind: ConfigMap
metadata:
  {{- include "rdmareg.metadata" . | nindent 2 }}
data:
  {{- /* JSON's scalars and lists are valid TOML, and toToml would write 8 as 8.0. */}}
  classes.toml: |
    version = 1
    domain = {{ toJson .Values.domain }}
    {{- range $name, $class := .Values.classes }}

    [classes.{{ $name }}]
    {{- range $key, $value := omit $class "limits" "devices" }}
    {{ snakecase $key }} = {{ toJson $value }}
    {{- end }}
    {{- with $class.devices }}
    devices = {{ toJson . }}
    {{- end }}
    {{- range $key, $value := $class.limits }}
    limits.{{ snakecase $key }} = {{ toJson $value }}
    {{- end }}
    {{- end }}
  {{- if eq .Values.mode "sidecar" }}
  rdmareg.toml: {{ toJson .Values.daemon.config }}
  {{- end }}
