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
      containers:
        - name: node
          image: dsec
          imagePullPolicy: IfNotPresent
          args:
            - serve
            - --store=/store
            - --listen=unix:///run/dsec/dsec.sock
            - --listen=tcp://$(ADDRESS):7600
            - --etcd=https://etcd-0.etcd.dsec.svc:2379,https://etcd-1.etcd.dsec.svc:2379,https://etcd-2.etcd.dsec.svc:2379
            - --etcd-ca=/tls/ca.crt
            - --etcd-cert=/tls/tls.crt
            - --etcd-key=/tls/tls.key
          env:
            - name: ADDRESS
              valueFrom: {fieldRef: {fieldPath: status.podIP}}
            - name: DSEC_TOKEN
              valueFrom: {secretKeyRef: {name: dsec-tokens, key: node}}
          ports:
            - {name: dsec, containerPort: 7600}
          readinessProbe:
            exec: {command: [dsec, node, ls]}
            timeoutSeconds: 5
          # No limit: a node admits by what the machine has free.
          resources:
            requests: {cpu: "1", memory: 2Gi}
          securityContext: {privileged: true}
          volumeMounts:
            - {name: root, mountPath: /var/lib/dsec}
            - {name: store, mountPath: /store}
            - {name: devices, mountPath: /dev}
            - {name: tls, mountPath: /tls, readOnly: true}
      volumes:
        - name: root
          hostPath: {path: /var/lib/dsec, type: DirectoryOrCreate}
        # 3FS or NFS, mounted on every machine. A machine that lacks it starts no node.
        - name: store
          hostPath: {path: /mnt/shared/dsec, type: Directory}
        # Loop and ublk devices appear while it runs.
        - name: devices
          hostPath: {path: /dev, type: Directory}
        - name: tls
          secret: {secretName: dsec-tls, defaultMode: 0440}
