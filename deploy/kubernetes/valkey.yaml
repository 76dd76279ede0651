# Servers that share KV through a Valkey. Apply it in place of daemonset.yaml, after:
#   kubectl create secret generic kvshm-valkey --from-literal=password="$(openssl rand -hex 24)"
apiVersion: v1
kind: Service
metadata:
  name: kvshm-valkey
spec:
  selector: {app.kubernetes.io/name: kvshm-valkey}
  ports:
    - {name: valkey, port: 6379}
---
apiVersion: apps/v1
kind: Deployment
metadata:
  name: kvshm-valkey
spec:
  strategy: {type: Recreate}  # two behind one Service would each get a part of the writes
  selector:
    matchLabels: {app.kubernetes.io/name: kvshm-valkey}
  template:
    metadata:
      labels: {app.kubernetes.io/name: kvshm-valkey}
    spec:
      automountServiceAccountToken: false
      containers:
        - name: valkey
          image: valkey/valkey:9
          command: [valkey-server]
          args:
            - --requirepass
            - $(VALKEY_PASSWORD)
            - --save  # a cache needs no snapshots
            - ""
            - --maxmemory
            - 400gb
            - --maxmemory-policy
            - allkeys-lru
          env:
            - name: VALKEY_PASSWORD
              valueFrom: {secretKeyRef: {name: kvshm-valkey, key: password}}
          ports:
            - {name: valkey, containerPort: 6379}
          resources:
            requests: {cpu: "2", memory: 440Gi}
            limits: {memory: 440Gi}
          securityContext:
            allowPrivilegeEscalation: false
            capabilities: {drop: [ALL]}
            readOnlyRootFilesystem: true
            runAsNonRoot: true
            runAsUser: 65532
          readinessProbe:
            tcpSocket: {port: valkey}
---
apiVersion: apps/v1
kind: DaemonSet
metadata:
  name: kvshm
spec:
  selector:
    matchLabels: {app.kubernetes.io/name: kvshm}
  updateStrategy:
    # The old server must have left before the new one can take over its pool.
    rollingUpdate: {maxSurge: 0, maxUnavailable: 1}
  template:
    metadata:
      labels: {app.kubernetes.io/name: kvshm}
      annotations: {prometheus.io/scrape: "true", prometheus.io/port: "8080"}
    spec:
      automountServiceAccountToken: false
      nodeSelector: {nvidia.com/gpu.present: "true"}
      tolerations:
        - {key: nvidia.com/gpu, operator: Exists, effect: NoSchedule}
      volumes:
        - name: shm
          hostPath: {path: /dev/shm, type: Directory}
      containers:
        - name: kvshm
          image: registry.example/kvshm:latest  # built from deploy/Dockerfile
          args:
            - server
            - --host=ipc:///dev/shm/kvshm.sock
            - --l1-size-gb=60
            - --keep-l1=main
            - --l2=valkey://kvshm-valkey:6379/kvshm
            - --http-host=0.0.0.0  # the pod's own network, for the probes and Prometheus
          env:
            - name: VALKEY_PASSWORD
              valueFrom: {secretKeyRef: {name: kvshm-valkey, key: password}}
          ports:
            - {name: http, containerPort: 8080}
          volumeMounts:
            - {name: shm, mountPath: /dev/shm}
          resources:
            requests: {cpu: "1", memory: 64Gi}
            limits: {memory: 64Gi}  # L1 counts against it, with its page tables and the index
          securityContext:
            allowPrivilegeEscalation: false
            capabilities: {drop: [ALL]}
            readOnlyRootFilesystem: true
            runAsNonRoot: true
          startupProbe:
            httpGet: {path: /healthcheck, port: http}
            periodSeconds: 2
            failureThreshold: 60
          livenessProbe:
            httpGet: {path: /healthcheck, port: http}
            timeoutSeconds: 10
