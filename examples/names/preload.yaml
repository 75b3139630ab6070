# An init container reads a model into the GPU once. The worker attaches to it in milliseconds, at
# its first start and after every crash, and needs no access to the files.
#
# Replace the image, which must have the rdmareg wheel, and the volume claim. Both containers ask
# for the same resources, so the kubelet gives them one GPU and the plugin gives them one tenant.
apiVersion: v1
kind: Pod
metadata:
  name: llama
spec:
  restartPolicy: OnFailure
  securityContext:
    runAsNonRoot: true
    runAsUser: 1000
    seccompProfile: {type: RuntimeDefault}
  initContainers:
    - name: load
      image: YOUR-IMAGE
      # The time limit must cover the pull of the worker's image, and the pauses between restarts.
      command: [rdmareg, load, llama/8b, /models/llama-8b, --to=0, --ttl=1h]
      resources:
        limits: {nvidia.com/gpu: 1, rdmareg.io/default: 1}
      securityContext: {allowPrivilegeEscalation: false, capabilities: {drop: [ALL]}}
      volumeMounts:
        - {name: models, mountPath: /models, readOnly: true}
  containers:
    - name: worker
      image: YOUR-IMAGE
      # If the daemon runs as a sidecar, its restart loses the name. To recover from that too, mount
      # the volume here, and call client.load("llama/8b", "/models/llama-8b", to=0) instead.
      command:
        - python3
        - -c
        - |
          import rdmareg
          state = rdmareg.connect().attach("llama/8b")
          print("attached", len(state), "tensors")
      resources:
        limits: {nvidia.com/gpu: 1, rdmareg.io/default: 1}
      securityContext: {allowPrivilegeEscalation: false, capabilities: {drop: [ALL]}}
  volumes:
    - name: models
      persistentVolumeClaim: {claimName: models, readOnly: true}
