# psrt's demo as a job of five containers: docker compose -f docker/compose.yaml up --build
# To give a worker GPUs, add `gpus: all` to it.
name: psrt

x-job: &job
  DMLC_NUM_WORKER: "2"
  DMLC_NUM_SERVER: "2"
  DMLC_PS_ROOT_URI: scheduler
  DMLC_PS_ROOT_PORT: "9000"

x-service: &service
  build: {context: .., dockerfile: docker/Dockerfile, target: server}

x-worker: &worker
  build: {context: .., dockerfile: docker/Dockerfile, target: worker}
  command: [bpslaunch, python, -m, psrt.demo.train, "rotate:bits=2", "600"]
  shm_size: 8gb # for NCCL and data loaders; the default is 64 MB

services:
  scheduler:
    <<: *service
    environment: {<<: *job, DMLC_ROLE: scheduler}
  server:
    <<: *service
    environment: {<<: *job, DMLC_ROLE: server}
    deploy: {replicas: 2}
  worker0:
    <<: *worker
    environment: {<<: *job, DMLC_ROLE: worker, DMLC_WORKER_ID: "0"}
  worker1:
    <<: *worker
    environment: {<<: *job, DMLC_ROLE: worker, DMLC_WORKER_ID: "1"}
