apiVersion: v1
kind: ConfigMap
metadata: {name: node-local-dns}
data:
  Corefile.base: {{ toJson .Values.corefile }}
---
apiVersion: apps/v1
kind: DaemonSet
metadata: {name: node-local-dns}
spec:
  selector:
    matchLabels: {k8s-app: node-local-dns}
  template:
    metadata:
      labels: {k8s-app: node-local-dns}
      annotations: {{ toJson (.Values.podAnnotations | default dict) }}
    spec:
      priorityClassName: system-node-critical
      hostNetwork: true
      dnsPolicy: Default
      automountServiceAccountToken: false
      nodeSelector: {kubernetes.io/os: linux}
      tolerations: [{operator: Exists}]
      volumes:
        - {name: config, configMap: {name: node-local-dns}}
        - {name: stubs, emptyDir: {}}
      containers:
        - name: node-cache
          image: "{{ .Values.image.repository }}:{{ .Values.image.tag }}"
          args: ["-localip={{ .Values.address }}", -conf=/etc/Corefile, -upstreamsvc=kube-dns, -setupiptables=false]
          resources: {{ toJson .Values.resources }}
          securityContext:
            capabilities: {add: [NET_ADMIN]}
          livenessProbe:
            httpGet: {host: "{{ .Values.address }}", path: /health, port: 3989}
            initialDelaySeconds: 60
            timeoutSeconds: 5
          volumeMounts:
            - {name: config, mountPath: /etc/coredns}
            - {name: stubs, mountPath: /etc/kube-dns}
