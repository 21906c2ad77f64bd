{{- $new := genSelfSignedCert "pod-identity-webhook" nil (list (printf "pod-identity-webhook.%s.svc" .Release.Namespace)) 3650 }}
{{- $tls := dig "data" (dict "tls.crt" (b64enc $new.Cert) "tls.key" (b64enc $new.Key)) (lookup "v1" "Secret" .Release.Namespace "pod-identity-webhook") }}
apiVersion: v1
kind: Secret
metadata: {name: pod-identity-webhook}
type: kubernetes.io/tls
data: {{ toJson $tls }}
---
apiVersion: v1
kind: ServiceAccount
metadata: {name: pod-identity-webhook}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRole
metadata: {name: "windlass:pod-identity-webhook"}
rules:
  - {apiGroups: [""], resources: [serviceaccounts], verbs: [get, list, watch]}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRoleBinding
metadata: {name: "windlass:pod-identity-webhook"}
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: ClusterRole, name: "windlass:pod-identity-webhook"}
subjects:
  - kind: ServiceAccount
    name: pod-identity-webhook
    namespace: {{ .Release.Namespace }}
---
apiVersion: apps/v1
kind: Deployment
metadata: {name: pod-identity-webhook}
spec:
  replicas: {{ .Values.replicas }}
  selector:
    matchLabels: {k8s-app: pod-identity-webhook}
  template:
    metadata:
      labels: {k8s-app: pod-identity-webhook}
    spec:
      serviceAccountName: pod-identity-webhook
      priorityClassName: system-cluster-critical
      nodeSelector: {kubernetes.io/os: linux}
      tolerations: {{ toJson .Values.tolerations }}
      volumes:
        - {name: tls, secret: {secretName: pod-identity-webhook}}
      containers:
        - name: pod-identity-webhook
          image: "{{ .Values.image.repository }}:{{ .Values.image.tag }}"
          command:
            - /webhook
            - --in-cluster=false
            - --port=8443
            - --annotation-prefix=eks.amazonaws.com
            - --token-audience=amazonaws.com
            - --sts-regional-endpoint
            - --aws-default-region={{ .Values.region }}
            - --logtostderr
          resources: {{ toJson .Values.resources }}
          readinessProbe:
            httpGet: {scheme: HTTPS, path: /healthz, port: 8443}
          volumeMounts:
            - {name: tls, mountPath: /etc/webhook/certs, readOnly: true}
---
apiVersion: v1
kind: Service
metadata: {name: pod-identity-webhook}
spec:
  selector: {k8s-app: pod-identity-webhook}
  ports: [{port: 443, targetPort: 8443}]
---
apiVersion: admissionregistration.k8s.io/v1
kind: MutatingWebhookConfiguration
metadata: {name: pod-identity-webhook}
webhooks:
  - name: pod-identity-webhook.amazonaws.com
    # Otherwise no pod could start while it is down, not even the pod network's.
    failurePolicy: Ignore
    sideEffects: None
    admissionReviewVersions: [v1beta1]
    rules:
      - {apiGroups: [""], apiVersions: [v1], resources: [pods], operations: [CREATE]}
    clientConfig:
      caBundle: {{ get $tls "tls.crt" }}
      service: {name: pod-identity-webhook, namespace: "{{ .Release.Namespace }}", path: /mutate}
