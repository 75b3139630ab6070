{{- define "rdmareg.name" -}}
{{- ternary .Release.Name (print .Release.Name "-rdmareg") (contains "rdmareg" .Release.Name) -}}
{{- end -}}

{{- define "rdmareg.selector" -}}
app.kubernetes.io/name: rdmareg
app.kubernetes.io/instance: {{ .Release.Name | quote }}
{{- end -}}

{{- define "rdmareg.metadata" -}}
name: {{ include "rdmareg.name" . }}
namespace: {{ .Release.Namespace | quote }}
labels:
  {{- include "rdmareg.selector" . | nindent 2 }}
  app.kubernetes.io/version: {{ .Chart.AppVersion | quote }}
  app.kubernetes.io/managed-by: {{ .Release.Service }}
{{- end -}}

{{- define "rdmareg.image" -}}
{{- /* Helm reads a tag of digits as a float. toJson prints that without an exponent. */ -}}
image: "{{ .Values.image.repository }}:{{ .Values.image.tag | default .Chart.AppVersion | toJson | trimAll "\"" }}"
imagePullPolicy: {{ .Values.image.pullPolicy }}
{{- end -}}

{{- define "rdmareg.serviceAccount" -}}
{{- with .Values.serviceAccount -}}
{{- .name | default (ternary (include "rdmareg.name" $) "" (not (not .create))) -}}
{{- end -}}
{{- end -}}

{{- /* What decides where a pod of ours may run. */ -}}
{{- define "rdmareg.placement" -}}
# Neither program talks to the API server.
automountServiceAccountToken: false
enableServiceLinks: false
{{- range $key := list "priorityClassName" "imagePullSecrets" "nodeSelector" "affinity" "tolerations" }}
{{- with get $.Values $key }}
{{ $key }}: {{ toJson . }}
{{- end }}
{{- end }}
{{- end -}}

{{- /* JSON's scalars and lists are valid TOML, and toToml would write 8 as 8.0. */ -}}
{{- define "rdmareg.classes" -}}
version = 1
domain = {{ toJson .Values.domain }}
{{- range $name, $class := .Values.classes }}

[classes.{{ $name }}]
{{- range $key, $value := omit $class "devices" }}
{{- if kindIs "map" $value }}
{{- range $inner, $each := $value }}
{{ snakecase $key }}.{{ snakecase $inner }} = {{ toJson $each }}
{{- end }}
{{- else }}
{{ snakecase $key }} = {{ toJson $value }}
{{- end }}
{{- end }}
{{- with $class.devices }}
devices = {{ toJson . }}
{{- end }}
{{- end }}
{{- end -}}
