# A GKE cluster. The version "portable" is a Kubernetes minor version that EKS, GKE and AKS all
# offer. Set your own project first. See docs/managed.md.
#   windlass up -f examples/managed.yaml --yes
apiVersion: windlass/v1
kind: Cluster
metadata:
  name: ci
spec:
  cloudProvider: gke
  kubernetesVersion: portable
  project: my-project
  subnets:
    - { name: main, region: us-east1, type: Private }
---
apiVersion: windlass/v1
kind: InstanceGroup
metadata:
  name: nodes
spec:
  role: Node
  minSize: 2
  maxSize: 6
  spot: true
  nodeLabels: { team: qa }
