# Two pods train together over RDMA, with an image that knows nothing of rdmareg. They have no
# device nodes, capabilities or root. Replace the two images, then:
#
#   kubectl create configmap train --from-file=train.py && kubectl apply -f job.yaml
apiVersion: v1
kind: Service
metadata:
  name: train
spec:
  clusterIP: None
  publishNotReadyAddresses: true
  selector: {job-name: train}
---
apiVersion: batch/v1
kind: Job
metadata:
  name: train
spec:
  completionMode: Indexed
  completions: 2
  parallelism: 2
  template:
    spec:
      subdomain: train
      restartPolicy: Never
      securityContext:
        runAsNonRoot: true
        runAsUser: 1000
        seccompProfile: {type: RuntimeDefault}
      initContainers:
        - name: plugin
          image: REGISTRY/rdmareg:VERSION
          command: [/usr/bin/cp, -R, /usr/lib/rdmareg/nccl/., /rdmareg]
          securityContext: {allowPrivilegeEscalation: false, capabilities: {drop: [ALL]}}
          volumeMounts:
            - {name: plugin, mountPath: /rdmareg}
      containers:
        - name: train
          image: YOUR-PYTORCH-IMAGE
          command:
            - torchrun
            - --nnodes=2
            - --nproc-per-node=gpu
            - --node-rank=$(JOB_COMPLETION_INDEX)
            - --master-addr=train-0.train
            - /job/train.py
          env:
            - {name: NCCL_NET_PLUGIN, value: /rdmareg/libnccl-net-rdmareg.so}
            - {name: NCCL_NET, value: rdmareg}
            - {name: USER, value: train}  # PyTorch needs a name for its cache.
          resources:
            limits: {nvidia.com/gpu: 1, rdmareg.io/default: 1}
          securityContext: {allowPrivilegeEscalation: false, capabilities: {drop: [ALL]}}
          volumeMounts:
            - {name: plugin, mountPath: /rdmareg, readOnly: true}
            - {name: job, mountPath: /job, readOnly: true}
            - {name: shm, mountPath: /dev/shm}
      volumes:
        - {name: plugin, emptyDir: {}}
        - {name: job, configMap: {name: train}}
        - {name: shm, emptyDir: {medium: Memory}}
