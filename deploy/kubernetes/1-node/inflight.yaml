apiVersion: apps/v1
kind: StatefulSet
metadata:
  name: inflight
spec:
  replicas: 1
  serviceName: inflight
  podManagementPolicy: Parallel
  selector:
    matchLabels: {app: inflight}
  template:
    metadata:
      labels: {app: inflight}
    spec:
      affinity:
        podAntiAffinity:
          requiredDuringSchedulingIgnoredDuringExecution:
            - topologyKey: kubernetes.io/hostname
              labelSelector:
                matchLabels: {app: inflight}
      automountServiceAccountToken: false
      securityContext: {runAsNonRoot: true, fsGroup: 1000, fsGroupChangePolicy: OnRootMismatch}
      terminationGracePeriodSeconds: 80  # more than preStop and --shutdown-timeout together
      containers:
        - name: inflight
          image: inflight:0.1.0
          # Gateways scrape /metrics without a key.
          args: [HuggingFaceTB/SmolLM2-135M-Instruct, --device=cuda, --public-metrics, --shutdown-timeout=60]
          env:
            - name: INFLIGHT_API_KEY
              valueFrom:
                secretKeyRef: {name: inflight, key: api-key}
            - name: HF_TOKEN
              valueFrom:
                secretKeyRef: {name: inflight, key: hf-token, optional: true}
          ports:
            - {name: http, containerPort: 8000}
          resources:
            requests: {cpu: "4", memory: 16Gi}
            limits: {nvidia.com/gpu: "1"}
          securityContext:
            allowPrivilegeEscalation: false
            capabilities: {drop: [ALL]}
          startupProbe:  # half an hour to download, load and compile
            httpGet: {path: /health, port: http}
            periodSeconds: 5
            failureThreshold: 360
          readinessProbe:
            httpGet: {path: /health, port: http}
            periodSeconds: 5
            timeoutSeconds: 3
          livenessProbe:
            httpGet: {path: /health, port: http}
            timeoutSeconds: 5
            failureThreshold: 6
          lifecycle:
            preStop:  # SIGTERM closes the port, so the Service must first stop sending
              exec: {command: [sleep, "10"]}
          volumeMounts:
            - {name: models, mountPath: /models}
            - {name: shared-memory, mountPath: /dev/shm}  # for --tp-size and --replicas
      volumes:
        - name: shared-memory
          emptyDir: {medium: Memory, sizeLimit: 2Gi}
  volumeClaimTemplates:
    - metadata:
        name: models
      spec:
        accessModes: [ReadWriteOnce]
        resources:
          requests: {storage: 100Gi}
---
apiVersion: v1
kind: Service
metadata:
  name: inflight
spec:
  selector: {app: inflight}
  ports:
    - {name: http, port: 8000, targetPort: http}
---
apiVersion: policy/v1
kind: PodDisruptionBudget
metadata:
  name: inflight
spec:
  maxUnavailable: 1
  selector:
    matchLabels: {app: inflight}
