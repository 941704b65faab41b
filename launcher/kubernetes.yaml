# Two workers and two servers: kubectl apply -f launcher/kubernetes.yaml
# Set the images (see docker/) and the workers' command. Keep each Job's counts equal to those in the ConfigMap.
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
  backoffLimit: 0
  template:
    metadata:
      labels: {app: psrt, role: scheduler}
    spec:
      restartPolicy: Never
      containers:
        - name: scheduler
          image: registry.example.com/psrt-server:0.1.0
          command: [bpslaunch]
          envFrom:
            - configMapRef: {name: psrt-job}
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
  backoffLimit: 0
  template:
    metadata:
      labels: {app: psrt, role: server}
    spec:
      restartPolicy: Never
      containers:
        - name: server
          image: registry.example.com/psrt-server:0.1.0
          command: [bpslaunch]
          envFrom:
            - configMapRef: {name: psrt-job}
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
  backoffLimit: 0
  template:
    metadata:
      labels: {app: psrt, role: worker}
    spec:
      restartPolicy: Never
      containers:
        - name: worker
          image: registry.example.com/psrt-worker:0.1.0
          command: [bpslaunch, python, -m, psrt.demo.train, "rotate:bits=2", "600"]
          envFrom:
            - configMapRef: {name: psrt-job}
          env:
            - {name: DMLC_ROLE, value: worker}
            - name: DMLC_WORKER_ID
              valueFrom:
                fieldRef:
                  fieldPath: metadata.annotations['batch.kubernetes.io/job-completion-index']
          resources:
            limits: {nvidia.com/gpu: 1}
