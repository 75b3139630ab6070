{{- $sidecar := eq .Values.mode "sidecar" -}}
{{- $paths := .Values.paths -}}
apiVersion: apps/v1
kind: DaemonSet
metadata:
  {{- include "rdmareg.metadata" . | nindent 2 }}
spec:
  selector:
    matchLabels:
      {{- include "rdmareg.selector" . | nindent 6 }}
  updateStrategy:
    type: {{ .Values.updateStrategy | default (ternary "OnDelete" "RollingUpdate" $sidecar) }}
  template:
    metadata:
      labels:
        {{- include "rdmareg.selector" . | nindent 8 }}
        {{- with .Values.podLabels }}
        {{- toYaml . | nindent 8 }}
        {{- end }}
      {{- with .Values.podAnnotations }}
      annotations: {{ toJson . }}
      {{- end }}
    spec:
      {{- include "rdmareg.placement" . | nindent 6 }}
      {{- with include "rdmareg.serviceAccount" . }}
      serviceAccountName: {{ quote . }}
      {{- end }}
      {{- if $sidecar }}
      # A RoCE port's addresses are those of the node's interfaces.
      hostNetwork: true
      {{- end }}
      containers:
        {{- if $sidecar }}
        - name: daemon
          {{- include "rdmareg.image" . | nindent 10 }}
          command: [/usr/bin/rdmaregd]
          args:
            - --config=/etc/rdmareg/rdmareg.toml
            - --wait-for-devices
            {{- range .Values.daemon.devices }}
            - {{ print "--device=" . | quote }}
            {{- end }}
            {{- with .Values.daemon.metrics }}
            {{- if hasPrefix "[" (toString .) }}
            {{- fail "daemon.metrics must be an IPv4 address, such as \":9747\"" }}
            {{- end }}
            - {{ print "--metrics=" . | quote }}
            {{- end }}
            {{- with .Values.daemon.tenantLabel }}
            - {{ print "--tenant-label=" . | quote }}
            {{- end }}
          {{- with .Values.daemon.env }}
          env: {{ toJson . }}
          {{- end }}
          {{- if (.Values.podMonitor | default dict).enabled }}
          ports:
            - {name: metrics, containerPort: {{ regexFind "[0-9]+$" (toString .Values.daemon.metrics) }}}
          {{- end }}
          securityContext:
            # Kubernetes has no narrower way to let a container open the node's devices. The daemon
            # drops the capabilities before it opens one.
            privileged: true
            {{- with .Values.daemon.seLinuxOptions }}
            seLinuxOptions: {{ toJson . }}
            {{- end }}
            readOnlyRootFilesystem: true
          # Patient, since a restart ends every key on the node.
          livenessProbe:
            exec:
              command: [/usr/bin/rdmaregctl, status, --timeout=20s]
            initialDelaySeconds: 60
            periodSeconds: 30
            timeoutSeconds: 25
          resources: {{ toJson .Values.daemon.resources }}
          volumeMounts:
            - {name: config, mountPath: /etc/rdmareg, readOnly: true}
            - {name: runtime, mountPath: /run/rdmareg}
            # Without it, a NIC that appears later would have no device node here.
            - {name: infiniband, mountPath: /dev/infiniband}
            {{- range .Values.daemon.extraVolumeMounts }}
            - {{ toJson . }}
            {{- end }}
        {{- end }}
        - name: plugin
          {{- include "rdmareg.image" . | nindent 10 }}
          command: [/usr/bin/rdmareg-device-plugin]
          args:
            - --config=/etc/rdmareg/classes.toml
            - {{ print "--runtime-dir=" $paths.runtime | quote }}
            - --own-pod=$(POD_NAMESPACE)/$(POD_NAME)
          env:
            - {name: POD_NAMESPACE, valueFrom: {fieldRef: {fieldPath: metadata.namespace}}}
            - {name: POD_NAME, valueFrom: {fieldRef: {fieldPath: metadata.name}}}
            {{- range .Values.plugin.env }}
            - {{ toJson . }}
            {{- end }}
          securityContext:
            {{- with .Values.plugin.seLinuxOptions }}
            seLinuxOptions: {{ toJson . }}
            {{- end }}
            runAsUser: 0  # The kubelet's sockets are root's.
            allowPrivilegeEscalation: false
            readOnlyRootFilesystem: true
            seccompProfile: {type: RuntimeDefault}
            capabilities:
              drop: [ALL]
              {{- if not $sidecar }}
              add: [DAC_OVERRIDE]  # admin.sock belongs to the service's user.
              {{- end }}
          resources: {{ toJson .Values.plugin.resources }}
          volumeMounts:
            - {name: config, mountPath: /etc/rdmareg, readOnly: true}
            - {name: runtime, mountPath: {{ quote $paths.runtime }}, readOnly: true}
            - {name: state, mountPath: /var/lib/rdmareg-device-plugin}
            - {name: device-plugins, mountPath: /var/lib/kubelet/device-plugins}
            - {name: pod-resources, mountPath: /var/lib/kubelet/pod-resources, readOnly: true}
            {{- range .Values.plugin.extraVolumeMounts }}
            - {{ toJson . }}
            {{- end }}
      volumes:
        - name: config
          configMap: {name: {{ include "rdmareg.name" . }}}
        - name: runtime
          hostPath:
            path: {{ quote $paths.runtime }}
            type: {{ ternary "DirectoryOrCreate" "Directory" $sidecar }}
        - name: state
          hostPath: {path: {{ quote $paths.state }}, type: DirectoryOrCreate}
        - name: device-plugins
          hostPath: {path: {{ quote $paths.devicePlugins }}, type: Directory}
        - name: pod-resources
          hostPath: {path: {{ quote $paths.podResources }}, type: Directory}
        {{- if $sidecar }}
        - name: infiniband
          hostPath: {path: /dev/infiniband, type: DirectoryOrCreate}
        {{- end }}
        {{- range .Values.extraVolumes }}
        - {{ toJson . }}
        {{- end }}
