# A cluster on five of your own hosts, which Windlass reaches over SSH. `ssh` connects to a host's
# address, or to its name if it has no address. See docs/metal.md.
#   windlass up -f examples/hosts.yaml --yes
apiVersion: windlass/v1
kind: Cluster
metadata:
  name: rack
spec:
  cloudProvider: metal
  kubernetesVersion: 1.36.7
  metal:
    sshUser: admin
---
apiVersion: windlass/v1
kind: InstanceGroup
metadata:
  name: control-plane
spec:
  role: ControlPlane
  hosts:
    - name: alder
    - name: birch
    - name: cedar
---
apiVersion: windlass/v1
kind: InstanceGroup
metadata:
  name: nodes
spec:
  role: Node
  hosts:
    - { name: dogwood, address: 192.0.2.14 }
    - { name: elm, address: elm.example.com, user: root, port: 2222, privateAddress: 192.0.2.15 }
