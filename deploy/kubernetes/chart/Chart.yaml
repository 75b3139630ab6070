apiVersion: v2
name: rdmareg
description: RDMA for unprivileged pods, through one daemon on each node
type: application
version: 0.2.0
appVersion: "0.2.0"
kubeVersion: ">=1.25.0-0"
