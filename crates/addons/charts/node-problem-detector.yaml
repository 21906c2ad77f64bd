apiVersion: v1
kind: ServiceAccount
metadata: {name: node-problem-detector}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRoleBinding
metadata: {name: "windlass:node-problem-detector"}
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: ClusterRole, name: "system:node-problem-detector"}
subjects:
  - kind: ServiceAccount
    name: node-problem-detector
    namespace: {{ .Release.Namespace }}
---
apiVersion: apps/v1
kind: DaemonSet
metadata: {name: node-problem-detector}
spec:
  selector:
    matchLabels: {k8s-app: node-problem-detector}
  template:
    metadata:
      labels: {k8s-app: node-problem-detector}
    spec:
      serviceAccountName: node-problem-detector
      priorityClassName: system-node-critical
      nodeSelector: {kubernetes.io/os: linux}
      tolerations: [{operator: Exists}]
      volumes:
        - {name: log, hostPath: {path: /var/log}}
        - {name: kmsg, hostPath: {path: /dev/kmsg}}
      containers:
        - name: node-problem-detector
          image: "{{ .Values.image.repository }}:{{ .Values.image.tag }}"
          command:
            - /node-problem-detector
            - --logtostderr
            - --config.system-log-monitor=/config/kernel-monitor.json,/config/readonly-monitor.json,/config/systemd-monitor.json
            - --config.custom-plugin-monitor=/config/kernel-monitor-counter.json,/config/systemd-monitor-counter.json
          env:
            - {name: NODE_NAME, valueFrom: {fieldRef: {fieldPath: spec.nodeName}}}
          resources: {{ toJson .Values.resources }}
          securityContext: {privileged: true}
          volumeMounts:
            - {name: log, mountPath: /var/log, readOnly: true}
            - {name: kmsg, mountPath: /dev/kmsg, readOnly: true}
