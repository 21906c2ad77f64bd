# A private cluster on GCE. The group "batch" has Spot workers on Container-Optimized OS, and
# scales up from zero. Set your own project and API access range first. See docs/gce.md.
#   windlass up -f examples/gce.yaml --state gs://BUCKET --yes
apiVersion: windlass/v1
kind: Cluster
metadata:
  name: shop
spec:
  cloudProvider: gce
  project: my-project
  kubernetesApiAccess: [192.0.2.0/24]
  subnets:
    - { name: main, region: us-east1, type: Private }
  networking:
    gce: {}
  clusterAutoscaler:
    enabled: true
---
apiVersion: windlass/v1
kind: InstanceGroup
metadata:
  name: control-plane
spec:
  role: ControlPlane
  zones: [us-east1-b]
---
apiVersion: windlass/v1
kind: InstanceGroup
metadata:
  name: nodes
spec:
  role: Node
  zones: [us-east1-b, us-east1-c]
---
apiVersion: windlass/v1
kind: InstanceGroup
metadata:
  name: batch
spec:
  role: Node
  image: cos-125
  machineType: n2-standard-8
  gcpProvisioningModel: SPOT
  localSSDs: 1
  minSize: 0
  maxSize: 20
