# sidecar: each node's pod runs the daemon and the device plugin.
# host:    it runs the plugin alone, beside the node's own rdmaregd.service.
mode: sidecar

image:
  repository: localhost/rdmareg
  tag: ""  # The chart's version.
  pullPolicy: IfNotPresent
imagePullSecrets: []

# A pod asks for a class as the resource DOMAIN/CLASS.
domain: rdmareg.io

# With none, there is one named `default`. Changes reach running nodes without a restart.
classes: {}
  # inference:
  #   scope: namespace  # Who shares a tenant: container, pod (the default) or namespace.
  #   slotsPerNic: 8    # How many can be requested on a node, for each NIC. The default is 64.
  #   devices: [mlx5_0, mlx5_1]
  #   limits:           # For each one requested. Any limit of the daemon's configuration.
  #     bytes: 160Gi    # 160G means the same here. 160e9 bytes is 160GB.
  #     hostBytes: 16Gi
  #     bandwidth: 25Gbit/s
  #   weight: 2         # Each tenant's share of a busy NIC. The default is 1.
  #   peers: [10.1.0.0/16]
  #   trafficClass: 106
  #   pkey: {default: 0x8001, allowed: [0x8002]}
  #   maxNameTtl: 30m
  #   keepGpuNames: true

# For sidecar mode.
daemon:
  # The text of rdmareg.toml.
  config: ""
  # The NICs to open. Empty means all of them.
  devices: []
  # Where to serve Prometheus metrics on the node's network, such as "0.0.0.0:9747".
  metrics: ""
  # On SELinux nodes, the context of the pods' socket directories, such as
  # system_u:object_r:container_file_t:s0.
  tenantLabel: ""
  env: []
  extraVolumeMounts: []
  seLinuxOptions: {}
  # Every brokered transfer on the node passes through the daemon, which uses up to one core for
  # each busy NIC. Set no CPU limit: throttling it would stall them all.
  resources:
    requests: {cpu: "1", memory: 128Mi}

plugin:
  env: []
  extraVolumeMounts: []
  # It needs the kubelet's sockets. A node without SELinux ignores this.
  seLinuxOptions: {type: spc_t}
  resources:
    requests: {cpu: 10m, memory: 32Mi}

extraVolumes: []

# Its token is never mounted. It is for admission policies, such as OpenShift's, and pull secrets.
serviceAccount:
  create: false
  name: ""  # With `create`, the default is the DaemonSet's name.
  annotations: {}

# For the Prometheus Operator. It needs daemon.metrics on an address other than the loopback one.
podMonitor:
  enabled: false
  interval: ""
  labels: {}

# Before an upgrade, a Job has the new image check daemon.config and the classes.
checkConfig: true

# On the node.
paths:
  runtime: /run/rdmareg
  state: /var/lib/rdmareg-device-plugin
  devicePlugins: /var/lib/kubelet/device-plugins
  podResources: /var/lib/kubelet/pod-resources

# OnDelete or RollingUpdate. The default is OnDelete in sidecar mode, where replacing a node's pod
# ends every key and name on it, and RollingUpdate in host mode.
updateStrategy: ""

priorityClassName: system-node-critical
nodeSelector: {}
affinity: {}
tolerations:
  - {operator: Exists, effect: NoSchedule}
podAnnotations: {}
podLabels: {}
