# vLLM, using the server that daemonset.yaml runs on its node. Its workers take the mapped route.
apiVersion: apps/v1
kind: Deployment
metadata:
  name: vllm
spec:
  selector:
    matchLabels: {app.kubernetes.io/name: vllm}
  template:
    metadata:
      labels: {app.kubernetes.io/name: vllm}
      annotations: {prometheus.io/scrape: "true", prometheus.io/port: "8000"}
    spec:
      volumes:
        - name: shm
          hostPath: {path: /dev/shm, type: Directory}
      containers:
        - name: vllm
          # Built from Dockerfile.engine. It must run as root or as the server's user, 65532.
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
