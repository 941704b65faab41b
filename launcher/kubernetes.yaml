# Two workers and two servers:
#
#   kubectl create secret generic psrt-token --from-literal=PSRT_TOKEN="$(openssl rand -hex 32)"
#   kubectl apply -f launcher/kubernetes.yaml
#
# Set the images (see docker/) and the workers' command. Keep each Job's counts equal to those in the ConfigMap.
# Whatever dies is restarted. A server or the scheduler then rejoins. A worker's death restarts the whole job, so have
# the script load its last checkpoint; or use elastic.State and set PSRT_MIN_WORKERS, and the worker rejoins too.
apiVersion: v1
kind: ConfigMap
metadata:
  name: psrt-job
data:
  DMLC_NUM_WORKER: "2"
  DMLC_NUM_SERVER: "2"
  DMLC_PS_ROOT_URI: psrt-scheduler
  DMLC_PS_ROOT_PORT: "9000"
  PSRT_START_TIMEOUT: "1200" # pulling a CUDA image takes minutes
---
apiVersion: v1
kind: Service
metadata:
  name: psrt-scheduler
spec:
  clusterIP: None
  selector: {app: psrt, role: scheduler}
  ports:
    - {name: control, port: 9000}
---
apiVersion: batch/v1
kind: Job
metadata:
  name: psrt-scheduler
spec:
  completions: 1
  parallelism: 1
  backoffLimit: 2147483647 # it counts all restarts of all the Job's pods
  template:
    metadata:
      labels: {app: psrt, role: scheduler}
    spec:
      restartPolicy: OnFailure
      enableServiceLinks: false # a Service named psrt-metrics would set PSRT_METRICS_PORT
      containers:
        - name: scheduler
          image: registry.example.com/psrt-server:0.1.0
          # An eviction sends the image's stop signal, at which the scheduler would end the job.
          # If it is killed, a server takes over.
          command: [sh, -c, 'bpslaunch & trap "kill -KILL $!" INT TERM; wait $!']
          envFrom:
            - configMapRef: {name: psrt-job}
            - secretRef: {name: psrt-token}
          env:
            - {name: DMLC_ROLE, value: scheduler}
          resources:
            requests: {cpu: 250m, memory: 256Mi}
---
apiVersion: batch/v1
kind: Job
metadata:
  name: psrt-server
spec:
  completions: 2
  parallelism: 2
  backoffLimit: 2147483647 # it counts all restarts of all the Job's pods
  template:
    metadata:
      labels: {app: psrt, role: server}
    spec:
      restartPolicy: OnFailure
      enableServiceLinks: false # a Service named psrt-metrics would set PSRT_METRICS_PORT
      containers:
        - name: server
          image: registry.example.com/psrt-server:0.1.0
          command: [bpslaunch]
          envFrom:
            - configMapRef: {name: psrt-job}
            - secretRef: {name: psrt-token}
          env:
            - {name: DMLC_ROLE, value: server}
          resources:
            requests: {cpu: "4", memory: 4Gi}
---
apiVersion: batch/v1
kind: Job
metadata:
  name: psrt-worker
spec:
  completions: 2
  parallelism: 2
  completionMode: Indexed
  backoffLimit: 2147483647 # it counts all restarts of all the Job's pods
  template:
    metadata:
      labels: {app: psrt, role: worker}
    spec:
      restartPolicy: OnFailure
      enableServiceLinks: false # a Service named psrt-metrics would set PSRT_METRICS_PORT
      containers:
        - name: worker
          image: registry.example.com/psrt-worker:0.1.0
          command: [bpslaunch, python, -m, psrt.demo.train, "rotate:bits=2", "600"]
          envFrom:
            - configMapRef: {name: psrt-job}
            - secretRef: {name: psrt-token}
          env:
            - {name: DMLC_ROLE, value: worker}
            - name: DMLC_WORKER_ID
              valueFrom:
                fieldRef:
                  fieldPath: metadata.annotations['batch.kubernetes.io/job-completion-index']
          resources:
            limits: {nvidia.com/gpu: 1}
          volumeMounts:
            - {name: shm, mountPath: /dev/shm}
      volumes:
        # For NCCL and data loaders; the default is 64 MB.
        - {name: shm, emptyDir: {medium: Memory, sizeLimit: 8Gi}}
