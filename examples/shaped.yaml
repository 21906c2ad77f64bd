# A local cluster with custom flags, an audit policy, a hook, sysctls, a registry mirror and a second etcd for Events.
apiVersion: windlass/v1
kind: Cluster
metadata:
  name: shaped
spec:
  cloudProvider: local
  etcdClusters:
    - name: main
    - name: events
  kubeAPIServer:
    auditPolicyFile: /srv/kubernetes/audit.yaml
    auditLogMaxAge: 7
    enableAdmissionPlugins: [NamespaceExists]
    extraArgs:
      shutdown-delay-duration: 5s
  kubelet:
    maxPods: 60
    kubeReserved:
      memory: 200Mi
  containerd:
    registryMirrors:
      registry.example.com: [https://mirror.example.com]
  sysctlParameters:
    - net.core.somaxconn=8192
  fileAssets:
    - name: audit-policy
      path: /srv/kubernetes/audit.yaml
      roles: [ControlPlane]
      content: |
        apiVersion: audit.k8s.io/v1
        kind: Policy
        rules:
          - level: Metadata
  hooks:
    - name: make-scratch
      before: [kubelet.service]
      manifest: |
        Type=oneshot
        ExecStart=/bin/mkdir -p /srv/scratch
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
  minSize: 2
