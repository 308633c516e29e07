# The store is a shared folder. For a bucket, apply patches/s3.json, as docs/guides/deployment.md#install shows.
apiVersion: apps/v1
kind: DaemonSet
metadata: {name: node, namespace: dsec}
spec:
  # Deleting a pod ends its sandboxes, so drain each node first.
  updateStrategy: {type: OnDelete}
  selector:
    matchLabels: {app: node}
  template:
    metadata:
      labels: {app: node}
    spec:
      nodeSelector: {dsec/node: "true"}
      automountServiceAccountToken: false
      terminationGracePeriodSeconds: 300
      initContainers:
        # A machine that lacks the store starts no node, which would make a store of its own on the local disk.
        - name: find-store
          image: dsec
          imagePullPolicy: IfNotPresent
          command: [ls, -d, /mnt/shared/dsec]
          volumeMounts:
            - {name: mounts, mountPath: /mnt}
      containers:
        - name: node
          image: dsec
          imagePullPolicy: IfNotPresent
          args:
            - serve
            - --store=$(STORE)
            - --listen=unix:///run/dsec/dsec.sock
            - --listen=tcp://$(ADDRESS):7600
            - --etcd=https://etcd-0.etcd.dsec.svc:2379,https://etcd-1.etcd.dsec.svc:2379,https://etcd-2.etcd.dsec.svc:2379
            - --etcd-ca=/tls/ca.crt
            - --etcd-cert=/tls/tls.crt
            - --etcd-key=/tls/tls.key
          env:
            - {name: STORE, value: /mnt/shared/dsec}
            - {name: DOCKER_CONFIG, value: /etc/dsec/docker}
            - name: ADDRESS
              valueFrom: {fieldRef: {fieldPath: status.podIP}}
            - name: DSEC_TOKEN
              valueFrom: {secretKeyRef: {name: dsec-tokens, key: node}}
          ports:
            - {name: dsec, containerPort: 7600}
          # Not a command, since the node must be alone in its cgroup when it starts.
          readinessProbe:
            tcpSocket: {port: dsec}
          # No limit: a node admits by what the machine has free.
          resources:
            requests: {cpu: "1", memory: 2Gi}
          securityContext: {privileged: true}
          volumeMounts:
            - {name: root, mountPath: /var/lib/dsec}
            - {name: mounts, mountPath: /mnt, mountPropagation: HostToContainer}
            - {name: devices, mountPath: /dev}
            - {name: cgroups, mountPath: /sys/fs/cgroup}
            - {name: tls, mountPath: /tls, readOnly: true}
            - {name: registries, mountPath: /etc/dsec/docker, readOnly: true}
      volumes:
        - name: root
          hostPath: {path: /var/lib/dsec, type: DirectoryOrCreate}
        # The folder above the store's mount point, so that the node sees it again after its FUSE client restarts.
        - name: mounts
          hostPath: {path: /mnt, type: Directory}
        # Loop and ublk devices appear while it runs.
        - name: devices
          hostPath: {path: /dev, type: Directory}
        # On a hybrid host, runc mounts only version 1.
        - name: cgroups
          hostPath: {path: /sys/fs/cgroup, type: Directory}
        - name: tls
          secret: {secretName: dsec-tls, defaultMode: 0440}
        - name: registries
          secret:
            secretName: dsec-registries
            optional: true
            defaultMode: 0400
            items: [{key: .dockerconfigjson, path: config.json}]
