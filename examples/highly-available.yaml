# A local cluster with three control planes and no outbound network access. It is written as for
# kOps, with one instance group for each etcd member.
#   windlass up -f examples/highly-available.yaml --yes
apiVersion: kops.k8s.io/v1alpha2
kind: Cluster
metadata:
  name: ha.example.com
spec:
  cloudProvider: local
  local:
    isolated: true
  kubernetesVersion: v1.33.4
  authorization:
    rbac: {}
  networking:
    kubenet: {}
  etcdClusters:
    - name: main
      etcdMembers:
        - { name: a, instanceGroup: master-a }
        - { name: b, instanceGroup: master-b }
        - { name: c, instanceGroup: master-c }
---
apiVersion: kops.k8s.io/v1alpha2
kind: InstanceGroup
metadata: { name: master-a }
spec: { role: Master, minSize: 1, maxSize: 1 }
---
apiVersion: kops.k8s.io/v1alpha2
kind: InstanceGroup
metadata: { name: master-b }
spec: { role: Master, minSize: 1, maxSize: 1 }
---
apiVersion: kops.k8s.io/v1alpha2
kind: InstanceGroup
metadata: { name: master-c }
spec: { role: Master, minSize: 1, maxSize: 1 }
---
apiVersion: kops.k8s.io/v1alpha2
kind: InstanceGroup
metadata: { name: nodes }
spec: { role: Node, minSize: 2, maxSize: 2 }
