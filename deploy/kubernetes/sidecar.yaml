# A server and one engine in one pod, for clusters that allow no hostPath.
# The cache survives a restart of either container, but not of the pod.
apiVersion: apps/v1
kind: Deployment
metadata:
  name: vllm-with-kvshm
spec:
  selector:
    matchLabels: {app.kubernetes.io/name: vllm-with-kvshm}
  template:
    metadata:
      labels: {app.kubernetes.io/name: vllm-with-kvshm}
      annotations: {prometheus.io/scrape: "true", prometheus.io/port: "8080"}
    spec:
      volumes:
        - name: shm
          emptyDir: {medium: Memory, sizeLimit: 64Gi}
      containers:
        - name: kvshm
          image: registry.example/kvshm:latest  # built from deploy/Dockerfile
          args:
            - server
            - --host=ipc:///dev/shm/kvshm.sock
            - --l1-size-gb=60
            - --keep-l1=main
            - --http-host=0.0.0.0
          ports:
            - {name: kvshm, containerPort: 8080}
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
            httpGet: {path: /healthcheck, port: kvshm}
            periodSeconds: 2
            failureThreshold: 60
          livenessProbe:
            httpGet: {path: /healthcheck, port: kvshm}
            timeoutSeconds: 10
        - name: vllm
          # vLLM's image with kvshm installed. It must run as root or as the server's user, 65532.
          image: registry.example/vllm-kvshm:latest
          command: [vllm, serve, Qwen/Qwen2.5-7B-Instruct]
          args:
            - --kv-transfer-config
            - >-
              {"kv_connector": "KVShmConnector", "kv_role": "kv_both",
              "kv_connector_extra_config": {"kvshm.host": "ipc:///dev/shm/kvshm.sock",
              "kvshm.weights": "content"}}
          ports:
            - {name: http, containerPort: 8000}
          volumeMounts:
            - {name: shm, mountPath: /dev/shm}
          resources:
            limits: {nvidia.com/gpu: 1}
          readinessProbe:
            httpGet: {path: /health, port: http}
