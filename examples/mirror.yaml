# A local cluster that downloads Kubernetes and the other components from your mirror. Without
# fileRepository, it downloads their release files from each project. See docs/assets.md.
#   windlass up -f examples/mirror.yaml --yes
apiVersion: windlass/v1
kind: Cluster
metadata:
  name: mirrored
spec:
  cloudProvider: local
  kubernetesVersion: 1.34.3
  assets:
    source: upstream
    fileRepository: https://mirror.example.com/kubernetes
---
apiVersion: windlass/v1
kind: InstanceGroup
metadata:
  name: control-plane
spec:
  role: ControlPlane
---
apiVersion: windlass/v1
kind: InstanceGroup
metadata:
  name: nodes
spec:
  role: Node
  minSize: 1
