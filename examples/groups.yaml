# A control plane and two groups of workers, one of them set aside for batch jobs.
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
