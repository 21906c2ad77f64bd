#!/bin/bash
# Turns a Windlass node into one that is ready for kubeadm: no cluster, kubeadm's kubelet unit, and images of the same
# programs. The pod network's config and routes stay, so kubeadm has no network addon to wait for.
set -euo pipefail
repository=$1
version=$2
export CONTAINERD_NAMESPACE=k8s.io

systemctl stop windlass-agent
systemctl stop 'kube*.service' 'etcd.service*' 'windlass-forwarder.service*'
# containerd itself removes a pod's task once it has ended; `ctr tasks delete` would wait for its streams for ever.
ctr tasks list --quiet | xargs -r -n1 ctr tasks kill --signal KILL || true
while [ -n "$(ctr tasks list --quiet)" ]; do [ $SECONDS -lt 60 ]; sleep 0.1; done
ctr containers list --quiet | xargs -r ctr containers delete
systemctl stop containerd
grep -o ' /var/lib/kubelet/[^ ]*' /proc/mounts | xargs -r umount || true
ip -all netns delete
nft delete table ip kube-proxy
rm -rf /etc/kubernetes /var/lib/kubelet/* /run/cni-ipam
systemctl start containerd

ln -s /var/cache/windlass/kubeadm /opt/windlass/bin/kubeadm
cat > /etc/systemd/system/kubelet.service <<'UNIT'
[Unit]
StartLimitIntervalSec=0
[Service]
EnvironmentFile=-/var/lib/kubelet/kubeadm-flags.env
ExecStart=/opt/windlass/bin/kubelet --bootstrap-kubeconfig=/etc/kubernetes/bootstrap-kubelet.conf \
  --kubeconfig=/etc/kubernetes/kubelet.conf --config=/var/lib/kubelet/config.yaml $KUBELET_KUBEADM_ARGS
Restart=always
RestartSec=1
UNIT
systemctl daemon-reload

# image NAME:TAG PROGRAM... makes an image of programs and their libraries. The first is the entry point.
image() {
    local name=$1 work program library
    shift
    work=$(mktemp -d)
    mkdir -p "$work/root/usr/local/bin"
    # ldd does not list the loader of a program that needs no library.
    cp --parents /lib64/ld-linux-x86-64.so.2 "$work/root"
    for program; do
        cp "$(command -v "$program")" "$work/root/usr/local/bin/"
        for library in $(ldd "$(command -v "$program")" 2>/dev/null | grep -o '/[^ ]*' || true); do
            cp --parents "$library" "$work/root"
        done
    done
    tar -cf "$work/layer.tar" -C "$work/root" .
    printf '{"architecture":"amd64","os":"linux","config":{"Entrypoint":["%s"],"Env":["PATH=/usr/local/bin"]},
        "rootfs":{"type":"layers","diff_ids":["sha256:%s"]}}' "$1" "$(sha256sum "$work/layer.tar" | cut -c-64)" > "$work/config.json"
    printf '[{"Config":"config.json","RepoTags":["%s"],"Layers":["layer.tar"]}]' "$repository/$name" > "$work/manifest.json"
    tar -c -C "$work" manifest.json config.json layer.tar | ctr images import -
    rm -rf "$work"
}

image "kube-proxy:$version" kube-proxy nft
image coredns:v1.8.4 coredns
if command -v kube-apiserver; then
    image etcd:3.5.16 etcd
    for component in kube-apiserver kube-controller-manager kube-scheduler; do
        image "$component:$version" "$component"
    done
fi
# So that writing these out does not fall into the timed part.
sync
