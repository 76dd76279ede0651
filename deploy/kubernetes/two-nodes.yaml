# One vLLM engine on two nodes of 8 GPUs. Each pod uses the server that daemonset.yaml runs on its
# node, so both name the same socket. vLLM needs both pods to start together: restart them as a pair.
apiVersion: v1
kind: Service
metadata:
  name: vllm-first-node
spec:
  clusterIP: None
  publishNotReadyAddresses: true  # the first node is ready only once the second has found it
  selector: {app.kubernetes.io/name: vllm-first-node}
  ports:
    - {name: http, port: 8000}
---
apiVersion: apps/v1
kind: Deployment
metadata:
  name: vllm-first-node
spec:
  strategy: {type: Recreate}
  selector:
    matchLabels: {app.kubernetes.io/name: vllm-first-node}
  template:
    metadata:
      labels: {app.kubernetes.io/name: vllm-first-node}
      annotations: {prometheus.io/scrape: "true", prometheus.io/port: "8000"}
    spec:
      volumes:
        - name: shm
          hostPath: {path: /dev/shm, type: Directory}
      containers:
        - name: vllm
          # vLLM's image with kvshm installed. It must run as root or as the server's user, 65532.
          image: registry.example/vllm-kvshm:latest
          command: [vllm, serve, Qwen/Qwen2.5-72B-Instruct]
          args:
            - --tensor-parallel-size=8
            - --pipeline-parallel-size=2
            - --nnodes=2
            - --node-rank=0
            - --master-addr=vllm-first-node
            - --kv-transfer-config
            - >-
              {"kv_connector": "KVShmConnector", "kv_role": "kv_both",
              "kv_connector_extra_config": {"kvshm.host": "ipc:///dev/shm/kvshm.sock",
              "kvshm.weights": "content"}}
          volumeMounts:
            - {name: shm, mountPath: /dev/shm}
          resources:
            limits: {nvidia.com/gpu: 8}
          ports:
            - {name: http, containerPort: 8000}
          readinessProbe:
            httpGet: {path: /health, port: http}
---
apiVersion: apps/v1
kind: Deployment
metadata:
  name: vllm-second-node
spec:
  strategy: {type: Recreate}
  selector:
    matchLabels: {app.kubernetes.io/name: vllm-second-node}
  template:
    metadata:
      labels: {app.kubernetes.io/name: vllm-second-node}
    spec:
      volumes:
        - name: shm
          hostPath: {path: /dev/shm, type: Directory}
      containers:
        - name: vllm
          # vLLM's image with kvshm installed. It must run as root or as the server's user, 65532.
          image: registry.example/vllm-kvshm:latest
          command: [vllm, serve, Qwen/Qwen2.5-72B-Instruct]
          args:
            - --tensor-parallel-size=8
            - --pipeline-parallel-size=2
            - --nnodes=2
            - --node-rank=1
            - --headless
            - --master-addr=vllm-first-node
            - --kv-transfer-config
            - >-
              {"kv_connector": "KVShmConnector", "kv_role": "kv_both",
              "kv_connector_extra_config": {"kvshm.host": "ipc:///dev/shm/kvshm.sock",
              "kvshm.weights": "content"}}
          volumeMounts:
            - {name: shm, mountPath: /dev/shm}
          resources:
            limits: {nvidia.com/gpu: 8}
