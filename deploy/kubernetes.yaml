# One replica on one GPU. docs/deployment.md says how to build the image and make the Secret.
apiVersion: v1
kind: ConfigMap
metadata:
  name: rimuru
data:
  config.yaml: |
    model: Qwen/Qwen3-30B-A3B-FP8
    device: cuda
    api-key-file: /etc/rimuru/keys/keys
    shutdown-timeout: 120
---
apiVersion: v1
kind: PersistentVolumeClaim
metadata:
  name: rimuru  # models and compiled kernels
spec:
  accessModes: [ReadWriteOnce]
  resources:
    requests:
      storage: 100Gi
---
apiVersion: apps/v1
kind: Deployment
metadata:
  name: rimuru
spec:
  replicas: 1
  strategy:
    type: Recreate  # the old pod must give up the GPU first
  selector:
    matchLabels: {app: rimuru}
  template:
    metadata:
      labels: {app: rimuru}
    spec:
      terminationGracePeriodSeconds: 135  # above shutdown-timeout
      automountServiceAccountToken: false
      securityContext: {runAsNonRoot: true, fsGroup: 10001, fsGroupChangePolicy: OnRootMismatch}
      containers:
        - name: rimuru
          image: registry.example.com/rimuru:0.1.0
          args: [--config, /etc/rimuru/config/config.yaml]
          ports:
            - {name: http, containerPort: 8000}
          resources:
            limits: {nvidia.com/gpu: 1, cpu: 8, memory: 64Gi}  # RAM holds every expert
          securityContext:
            allowPrivilegeEscalation: false
            capabilities: {drop: [ALL]}
          startupProbe:
            httpGet: {path: /live, port: http}
            periodSeconds: 2
            failureThreshold: 60
          livenessProbe:
            httpGet: {path: /live, port: http}
            timeoutSeconds: 10
          readinessProbe:
            httpGet: {path: /health, port: http}
            timeoutSeconds: 10
          volumeMounts:
            - {name: home, mountPath: /var/lib/rimuru}
            - {name: config, mountPath: /etc/rimuru/config}
            - {name: keys, mountPath: /etc/rimuru/keys}  # with a subPath, changes would not arrive
      volumes:
        - name: home
          persistentVolumeClaim: {claimName: rimuru}
        - name: config
          configMap: {name: rimuru}
        - name: keys
          secret: {secretName: rimuru-keys}
---
apiVersion: v1
kind: Service
metadata:
  name: rimuru
spec:
  selector: {app: rimuru}
  ports:
    - {name: http, port: 8000, targetPort: http}
