"""Clusters of real nodes (kubelet, containerd, kube-proxy) in namespaces of an unprivileged user."""
