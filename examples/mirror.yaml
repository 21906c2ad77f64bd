# The projects' own release files, from a mirror. Without fileRepository they come from the projects themselves.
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
