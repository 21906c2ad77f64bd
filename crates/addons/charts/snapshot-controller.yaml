apiVersion: v1
kind: ServiceAccount
metadata: {name: snapshot-controller}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRole
metadata: {name: "windlass:snapshot-controller"}
rules:
  - {apiGroups: [""], resources: [events], verbs: [list, watch, create, update, patch]}
  - {apiGroups: ["coordination.k8s.io"], resources: [leases], verbs: [get, list, watch, create, update, delete]}
  - {apiGroups: [""], resources: [persistentvolumes], verbs: [get, list, watch]}
  - {apiGroups: [""], resources: [persistentvolumeclaims], verbs: [get, list, watch, update]}
  - {apiGroups: ["snapshot.storage.k8s.io"], resources: [volumesnapshotclasses], verbs: [get, list, watch]}
  - {apiGroups: ["snapshot.storage.k8s.io"], resources: [volumesnapshots, volumesnapshotcontents], verbs: [get, list, watch, create, update, patch, delete]}
  - {apiGroups: ["snapshot.storage.k8s.io"], resources: [volumesnapshots/status, volumesnapshotcontents/status], verbs: [update, patch]}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRoleBinding
metadata: {name: "windlass:snapshot-controller"}
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: ClusterRole, name: "windlass:snapshot-controller"}
subjects:
  - kind: ServiceAccount
    name: snapshot-controller
    namespace: {{ .Release.Namespace }}
---
apiVersion: apps/v1
kind: Deployment
metadata: {name: snapshot-controller}
spec:
  replicas: {{ .Values.replicas }}
  selector:
    matchLabels: {k8s-app: snapshot-controller}
  template:
    metadata:
      labels: {k8s-app: snapshot-controller}
    spec:
      serviceAccountName: snapshot-controller
      priorityClassName: system-cluster-critical
      nodeSelector: {kubernetes.io/os: linux}
      tolerations: {{ toJson .Values.tolerations }}
      containers:
        - name: snapshot-controller
          image: "{{ .Values.image.repository }}:{{ .Values.image.tag }}"
          args: [--leader-election=true]
          resources: {{ toJson .Values.resources }}
{{- with .Values.defaultClassDriver }}
---
apiVersion: snapshot.storage.k8s.io/v1
kind: VolumeSnapshotClass
metadata:
  name: default
  annotations: {snapshot.storage.kubernetes.io/is-default-class: "true"}
driver: {{ . }}
deletionPolicy: Delete
{{- end }}
