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
image: "{{ .Values.image.repository }}:{{ .Values.image.tag | default .Chart.AppVersion }}"
imagePullPolicy: {{ .Values.image.pullPolicy }}
{{- end -}}
