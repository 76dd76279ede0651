# One server on each GPU node, for all of its engines (engine.yaml).
# It shares the node's /dev/shm with them and nothing else, and needs no GPU.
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
            - --http-host=0.0.0.0  # the pod's own network, for the probes and Prometheus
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
