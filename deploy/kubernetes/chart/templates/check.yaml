{{- /* Running pods ignore a bad file, so without this it would fail only at their next restart. */ -}}
{{- $config := and (eq .Values.mode "sidecar") .Values.daemon.config -}}
{{- if and (ne (toString .Values.checkConfig) "false") (or $config .Values.classes) }}
apiVersion: batch/v1
kind: Job
metadata:
  name: {{ include "rdmareg.name" . | trunc 57 | trimSuffix "-" }}-check
  {{- omit (include "rdmareg.metadata" . | fromYaml) "name" | toYaml | nindent 2 }}
  annotations:
    helm.sh/hook: pre-upgrade
    helm.sh/hook-delete-policy: before-hook-creation,hook-succeeded
    helm.sh/hook-output-log-policy: hook-failed
spec:
  backoffLimit: 0
  template:
    metadata:
      # The ConfigMap still has the old files, so the new ones come through these.
      annotations:
        rdmareg.io/classes: {{ include "rdmareg.classes" . | toJson }}
        rdmareg.io/daemon: {{ toJson ($config | default "") }}
    spec:
      {{- include "rdmareg.placement" . | nindent 6 }}
      {{- with .Values.serviceAccount }}
      {{- /* One that the chart makes may not exist before the upgrade. */}}
      {{- if and .name (not .create) }}
      serviceAccountName: {{ quote .name }}
      {{- end }}
      {{- end }}
      restartPolicy: Never
      containers:
        {{- range $name, $program := dict "classes" "rdmareg-device-plugin" "daemon" "rdmaregd" }}
        - name: {{ $name }}
          {{- include "rdmareg.image" $ | nindent 10 }}
          command: [/usr/bin/{{ $program }}]
          args: [--check-config=/check/{{ $name }}.toml]
          terminationMessagePolicy: FallbackToLogsOnError
          securityContext:
            runAsUser: 65534
            runAsNonRoot: true
            allowPrivilegeEscalation: false
            readOnlyRootFilesystem: true
            seccompProfile: {type: RuntimeDefault}
            capabilities: {drop: [ALL]}
          resources: {{ toJson $.Values.plugin.resources }}
          volumeMounts:
            - {name: check, mountPath: /check, readOnly: true}
        {{- end }}
      volumes:
        - name: check
          downwardAPI:
            items:
              {{- range list "classes" "daemon" }}
              - path: {{ . }}.toml
                fieldRef: {fieldPath: "metadata.annotations['rdmareg.io/{{ . }}']"}
              {{- end }}
{{- end }}
