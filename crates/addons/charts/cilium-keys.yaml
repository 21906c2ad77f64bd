# The IPsec key is made once, in the cluster, and never leaves it.
{{- $old := lookup "v1" "Secret" .Release.Namespace "cilium-ipsec-keys" }}
apiVersion: v1
kind: Secret
metadata: {name: cilium-ipsec-keys, annotations: {helm.sh/resource-policy: keep}}
data:
  keys: {{ dig "data" "keys" (printf "3+ rfc4106(gcm(aes)) %s 128" (randBytes 32 | sha256sum | trunc 40) | b64enc) $old }}
