# This runs Slotbook on KubeRay 1.6. docs/clusters.md makes the image and the three Secrets that this names.
apiVersion: v1
kind: ConfigMap
metadata:
  name: slotbook
  labels: {slotbook/part: config}
data:
  slotbook.yaml: |
    ledger:
      url: s3://your-bucket/slotbook   # For a store other than Amazon's, add its endpoint.

    cluster:
      max_gpus: 4                      # This is maxReplicas times a worker's GPUs.
      autoscale: {min_gpus: 1}

    prices:
      gpu_hour: "1.00"

    models:
      - name: qwen3-8b
        source: Qwen/Qwen3-8B-AWQ
        context: 16384
        slots: 32
        max_replicas: 4
        reasoning_parser: qwen3
        tool_parser: hermes
        prices: {input_mtok: "0.05", output_mtok: "0.20", seat_tok_s_hour: "0.005"}
---
# Ray reads these when a pod starts. The image holds the settings that keep it from calling out.
apiVersion: v1
kind: ConfigMap
metadata:
  name: slotbook-ray
data:
  # An engine that fills the pod's memory is not the fault of the ledger or the gateway.
  RAY_memory_monitor_refresh_ms: "0"
  RAY_worker_maximum_startup_concurrency: "16"
  RAY_worker_niceness: "0"
  # These turn on the fast path. Both timeouts must be longer than gateway.run_timeout, which is 30m by default.
  RAY_SERVE_THROUGHPUT_OPTIMIZED: "1"
  RAY_SERVE_ENABLE_HA_PROXY: "1"
  RAY_SERVE_HAPROXY_HARD_STOP_AFTER_S: "1860"
  RAY_SERVE_HAPROXY_TIMEOUT_SERVER_S: "1810"
  RAY_SERVE_HAPROXY_TIMEOUT_CLIENT_S: "5400"
  RAY_SERVE_HAPROXY_NBTHREAD: "1"
  RAY_SERVE_HAPROXY_METRICS_ENABLED: "0"
  # `deploy` gives the endpoint a deadline for headers. This gives one to the ports behind it too.
  RAY_SERVE_HTTP_PROXY_CALLBACK_IMPORT_PATH: serve_app.serve_hook:limit_connections
  # HAProxy logs over UDP by default, for which it opens a socket on every interface.
  RAY_SERVE_HAPROXY_LOG_TARGET: /tmp/haproxy-serve/syslog
---
apiVersion: ray.io/v1
kind: RayCluster
metadata:
  name: slotbook
spec:
  rayVersion: "2.61.0"   # KubeRay chooses its probes by this, and allows authOptions.
  authOptions:           # These apply to Ray's containers, the autoscaler, and the workers' wait for the head.
    mode: token
    secretName: slotbook-token
  enableInTreeAutoscaling: true
  autoscalerOptions:
    version: v2
    idleTimeoutSeconds: 60   # This counts from when Slotbook has given the node back.
  headGroupSpec:
    rayStartParams: {num-cpus: "0", num-gpus: "0"}
    template:
      metadata:
        annotations: {cluster-autoscaler.kubernetes.io/safe-to-evict: "false"}
      spec:
        restartPolicy: Never   # KubeRay replaces the pod instead, so a new head has a new sidecar.
        terminationGracePeriodSeconds: 60
        containers:
          # Ray's container must come first. It keeps KubeRay's probes, since workers must find it before Slotbook is
          # ready.
          - name: ray
            image: slotbook:0.5.0
            envFrom:
              - configMapRef: {name: slotbook-ray}
              - secretRef: {name: slotbook-nodes}
              - secretRef: {name: slotbook-head}
            resources:
              requests: {cpu: "4", memory: 8Gi}
              limits: {memory: 8Gi}
            volumeMounts:
              - {name: config, mountPath: /etc/slotbook, readOnly: true}
          - name: driver
            image: slotbook:0.5.0
            command: [sidecar.sh, /etc/slotbook/slotbook.yaml]
            env:
              - {name: RAY_AUTH_MODE, value: token}
              - name: RAY_AUTH_TOKEN
                valueFrom:
                  secretKeyRef: {name: slotbook-token, key: auth_token}
            resources:
              requests: {cpu: 100m, memory: 512Mi}
              limits: {memory: 512Mi}
            volumeMounts:
              - {name: config, mountPath: /etc/slotbook, readOnly: true}
        volumes:
          - name: config
            configMap: {name: slotbook}
  workerGroupSpecs:
    - groupName: gpu
      replicas: 1
      minReplicas: 1
      maxReplicas: 4
      rayStartParams: {}   # KubeRay counts the GPUs from the limits.
      template:
        metadata:
          annotations: {cluster-autoscaler.kubernetes.io/safe-to-evict: "false"}
        spec:
          restartPolicy: Never
          terminationGracePeriodSeconds: 60
          tolerations:
            - {key: nvidia.com/gpu, operator: Exists, effect: NoSchedule}
          containers:
            - name: ray
              image: slotbook:0.5.0
              envFrom:
                - configMapRef: {name: slotbook-ray}
                - secretRef: {name: slotbook-nodes}
              # KubeRay's own readiness probe passes as soon as Ray runs, when nothing listens on this port yet. Its
              # liveness probe is kept.
              readinessProbe:
                httpGet: {path: /readyz, port: 8000}
                periodSeconds: 2
                timeoutSeconds: 2
              resources:
                requests: {cpu: "6", memory: 24Gi, nvidia.com/gpu: "1"}
                limits: {memory: 24Gi, nvidia.com/gpu: "1"}
              volumeMounts:
                - {name: cache, mountPath: /home/slotbook/.cache}
          volumes:
            - name: cache
              emptyDir: {}
---
apiVersion: v1
kind: Service
metadata:
  name: slotbook
spec:
  selector: {ray.io/cluster: slotbook}   # KubeRay puts this on the head and on every worker.
  ports:
    - {name: http, port: 8000, targetPort: 8000}
