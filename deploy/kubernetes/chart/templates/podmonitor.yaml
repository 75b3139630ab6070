{{- if (.Values.podMonitor | default dict).enabled }}
{{- $address := toString .Values.daemon.metrics }}
{{- if or (ne .Values.mode "sidecar") (not (regexMatch "^[0-9.]*:[0-9]+$" $address)) (hasPrefix "127." $address) }}
{{- fail "podMonitor needs sidecar mode, and daemon.metrics on an address that Prometheus can reach, such as \":9747\"" }}
{{- end }}
apiVersion: monitoring.coreos.com/v1
kind: PodMonitor
metadata:
  {{- include "rdmareg.metadata" . | nindent 2 }}
    {{- with .Values.podMonitor.labels }}
    {{- toYaml . | nindent 4 }}
    {{- end }}
spec:
  selector:
    matchLabels:
      {{- include "rdmareg.selector" . | nindent 6 }}
  podMetricsEndpoints:
    - port: metrics
      {{- with .Values.podMonitor.interval }}
      interval: {{ quote . }}
      {{- end }}
{{- end }}
