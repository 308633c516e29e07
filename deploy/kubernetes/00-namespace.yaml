apiVersion: v1
kind: Namespace
metadata:
  name: dsec
  labels:
    # A node makes mounts, namespaces and cgroups.
    pod-security.kubernetes.io/enforce: privileged
