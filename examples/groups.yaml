# A local cluster with one control plane and two groups of workers. The group "batch" has a taint,
# which reserves it for batch jobs. See docs/manifest.md.
#   windlass up -f examples/groups.yaml --yes
apiVersion: windlass/v1
kind: Cluster
metadata:
  name: dev
spec:
  cloudProvider: local
  kubernetesVersion: 1.34.3
---
apiVersion: windlass/v1
kind: InstanceGroup
metadata:
  name: control-plane
  labels:
    kops.k8s.io/cluster: dev
spec:
  role: ControlPlane
---
apiVersion: windlass/v1
kind: InstanceGroup
metadata:
  name: nodes
  labels:
    kops.k8s.io/cluster: dev
spec:
  role: Node
  minSize: 2
---
apiVersion: windlass/v1
kind: InstanceGroup
metadata:
  name: batch
  labels:
    kops.k8s.io/cluster: dev
spec:
  role: Node
  minSize: 1
  nodeLabels:
    workload: batch
  taints:
    - workload=batch:NoSchedule
  kubelet:
    maxPods: 30
