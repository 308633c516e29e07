# Whoever can write here can make tokens, so it takes only clients with a certificate.
# That must name each member in full: docs/guides/deployment.md#the-certificate.
apiVersion: v1
kind: Service
metadata: {name: etcd, namespace: dsec}
spec:
  clusterIP: None
  publishNotReadyAddresses: true
  selector: {app: etcd}
  ports:
    - {name: client, port: 2379}
    - {name: peer, port: 2380}
---
apiVersion: apps/v1
kind: StatefulSet
metadata: {name: etcd, namespace: dsec}
spec:
  serviceName: etcd
  replicas: 3
  podManagementPolicy: Parallel
  selector:
    matchLabels: {app: etcd}
  template:
    metadata:
      labels: {app: etcd}
    spec:
      automountServiceAccountToken: false
      securityContext:
        runAsNonRoot: true
        runAsUser: 65534
        runAsGroup: 65534
        fsGroup: 65534
        seccompProfile: {type: RuntimeDefault}
      topologySpreadConstraints:
        - maxSkew: 1
          topologyKey: kubernetes.io/hostname
          whenUnsatisfiable: ScheduleAnyway
          labelSelector:
            matchLabels: {app: etcd}
      containers:
        - name: etcd
          image: dsec
          imagePullPolicy: IfNotPresent
          command: [etcd]
          args:
            - --name=$(NAME)
            - --data-dir=/data/etcd
            - --auto-compaction-retention=1
            - --listen-client-urls=https://0.0.0.0:2379
            - --advertise-client-urls=https://$(NAME).etcd.dsec.svc:2379
            - --listen-peer-urls=https://0.0.0.0:2380
            - --initial-advertise-peer-urls=https://$(NAME).etcd.dsec.svc:2380
            - --initial-cluster=etcd-0=https://etcd-0.etcd.dsec.svc:2380,etcd-1=https://etcd-1.etcd.dsec.svc:2380,etcd-2=https://etcd-2.etcd.dsec.svc:2380
            - --client-cert-auth
            - --trusted-ca-file=/tls/ca.crt
            - --cert-file=/tls/tls.crt
            - --key-file=/tls/tls.key
            - --peer-client-cert-auth
            - --peer-trusted-ca-file=/tls/ca.crt
            - --peer-cert-file=/tls/tls.crt
            - --peer-key-file=/tls/tls.key
          env:
            - name: NAME
              valueFrom: {fieldRef: {fieldPath: metadata.name}}
          readinessProbe:
            tcpSocket: {port: 2379}
          resources:
            requests: {cpu: 100m, memory: 256Mi}
          securityContext:
            allowPrivilegeEscalation: false
            readOnlyRootFilesystem: true
            capabilities: {drop: [ALL]}
          volumeMounts:
            - {name: data, mountPath: /data}
            - {name: tls, mountPath: /tls, readOnly: true}
      volumes:
        - name: tls
          secret: {secretName: dsec-tls, defaultMode: 0440}
  volumeClaimTemplates:
    - metadata: {name: data}
      spec:
        accessModes: [ReadWriteOnce]
        resources:
          requests: {storage: 4Gi}
---
apiVersion: policy/v1
kind: PodDisruptionBudget
metadata: {name: etcd, namespace: dsec}
spec:
  maxUnavailable: 1
  selector:
    matchLabels: {app: etcd}
