apiVersion: v1
kind: Service
metadata: {name: gateway, namespace: dsec}
spec:
  selector: {app: gateway}
  ports:
    - {name: dsec, port: 7600}
    - {name: http, port: 8080}
---
apiVersion: apps/v1
kind: Deployment
metadata: {name: gateway, namespace: dsec}
spec:
  replicas: 2
  selector:
    matchLabels: {app: gateway}
  template:
    metadata:
      labels: {app: gateway}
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
            matchLabels: {app: gateway}
      containers:
        - name: gateway
          image: dsec
          imagePullPolicy: IfNotPresent
          args:
            - gateway
            - --listen=tls://0.0.0.0:7600
            - --listen=unix:///tmp/ready.sock
            - --http=0.0.0.0:8080
            - --tls-cert=/tls/tls.crt
            - --tls-key=/tls/tls.key
            - --etcd=https://etcd-0.etcd.dsec.svc:2379,https://etcd-1.etcd.dsec.svc:2379,https://etcd-2.etcd.dsec.svc:2379
            - --etcd-ca=/tls/ca.crt
            - --etcd-cert=/tls/tls.crt
            - --etcd-key=/tls/tls.key
          env:
            - name: DSEC_TOKEN
              valueFrom: {secretKeyRef: {name: dsec-tokens, key: operator}}
            - name: DSEC_NODE_TOKEN
              valueFrom: {secretKeyRef: {name: dsec-tokens, key: node}}
            - {name: DSEC_ENDPOINT, value: "unix:///tmp/ready.sock"}
          ports:
            - {name: dsec, containerPort: 7600}
            - {name: http, containerPort: 8080}
          # The socket appears once it has heard from etcd.
          readinessProbe:
            exec: {command: [dsec, node, ls]}
            timeoutSeconds: 5
          resources:
            requests: {cpu: "1", memory: 2Gi}
          securityContext:
            allowPrivilegeEscalation: false
            readOnlyRootFilesystem: true
            capabilities: {drop: [ALL]}
          volumeMounts:
            - {name: tmp, mountPath: /tmp}
            - {name: tls, mountPath: /tls, readOnly: true}
      volumes:
        - {name: tmp, emptyDir: {}}
        - name: tls
          secret: {secretName: dsec-tls, defaultMode: 0440}
---
apiVersion: policy/v1
kind: PodDisruptionBudget
metadata: {name: gateway, namespace: dsec}
spec:
  maxUnavailable: 1
  selector:
    matchLabels: {app: gateway}
