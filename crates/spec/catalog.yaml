# The versions that Windlass can install.

defaultKubernetesVersion: 1.34.3

# One entry a minor, with the components that source `upstream` installs beside it. The etcd and CoreDNS lines follow
# kubeadm's, and containerd follows the table in its RELEASES.md. `tested` means that the tests boot this minor.
minors:
  - { minor: 32, tested: true, etcd: 3.5.26, containerd: 2.1.5, runc: 1.4.3, cniPlugins: 1.6.2, coredns: 1.11.3 }
  - { minor: 33, tested: true, etcd: 3.5.26, containerd: 2.1.5, runc: 1.4.3, cniPlugins: 1.6.2, coredns: 1.12.0 }
  - { minor: 34, tested: true, etcd: 3.6.8, containerd: 2.1.5, runc: 1.4.3, cniPlugins: 1.7.1, coredns: 1.12.1 }
  - { minor: 35, tested: false, etcd: 3.6.8, containerd: 2.3.4, runc: 1.4.3, cniPlugins: 1.8.0, coredns: 1.13.1 }
  - { minor: 36, tested: false, etcd: 3.6.8, containerd: 2.3.4, runc: 1.4.3, cniPlugins: 1.9.1, coredns: 1.14.2 }
  - { minor: 37, tested: false, etcd: 3.7.0, containerd: 2.3.4, runc: 1.4.3, cniPlugins: 1.9.1, coredns: 1.14.6 }

# The static init that serves as the pause image.
catatonit: 0.2.1

# Source `packages`: conda-forge's builds for linux-64. The rest comes from Debian, with the node image.
packages:
  common:
    - name: coredns
      version: 1.8.4
      file: coredns-1.8.4-ha8f183a_0.tar.bz2
      sha256: c08a38880c25d4e5ac2be81f308530d3be55a25b7ee6cbeea67552a449273c7e
  kubernetes:
    - version: 1.32.2
      build: h6d84b8b_0
      server: bbed8b69ea99bac5f6c0319de9db88ba70c9de3bfecae2224e2b1b0c4ee24c43
      node: f47bc0a3eb54bd87ba5738d12e16c98e11cd0fb1020e7e0b820fc4846e80b63e
      client: 0ac5f836afda3a0f8e4ccd7c47fee001dba80f501e1a9957c2d7adc3835da08b
    - version: 1.32.3
      build: h6d84b8b_0
      server: 2eef4c59ad4505b7b42c3e5aff72bb62fffa1d1c58f8ed8c90a339ff5f58cf6d
      node: 063ee1d817ee574d52bc037651c96b7dcb7c832fc228fb705bc52a88fec86786
      client: 387729132844fb0c71fce73adeb1502a05d52b1ec94299d3794b7d842e96cc0c
    - version: 1.33.4
      build: hc050d84_0
      server: a961963d4f91b4763933e3ca79fe67572a9a3a3826b1dfea4e159d0aca2f4cb9
      node: 9b18045f00f969cfd1691a7744bdd536e531c80b01178b73fadfc3fc181cb8aa
      client: 70e226ee1a834aa3d9d7010cdeebc5f51f52b0c370fb34e62a8ff1c8b4af32a1
    - version: 1.34.0
      build: h6950dcc_0
      server: 4c17b091d4a19ee33caf4bb0a693f200acdef2509956cbdf400f7fce4b35852a
      node: 464c7f3aa374e023cdb066b32e1715141a8c41c71a9c4c21e3a3e31199cda5cf
      client: a6ea465425d8789a5210839c2ebfc1c8fbd6af5b99c786881229ca8b8d2e579e
    - version: 1.34.3
      build: h6950dcc_0
      server: 631a0431adb3dde7c9599b4dc0f8b8b2c53d2c7bb3b1dc558f66adef0024c907
      node: d1f62e267993e810823d9feecd9937b0295115d285a703e345630a9df4131c16
      client: 1d64241b9bc5bd6513094543b98e19ce80918b9df392cee6e001aebaafadcc8e
