# Google Cloud. It needs google-api-python-client and your credentials. Set project_id, and check that the images have
# Docker and, for the GPU group, an NVIDIA driver for CUDA 13. From the root of the checkout:
#   python -m build --wheel && ray up cluster-configs/gcp.yaml
#   ray submit cluster-configs/gcp.yaml pipeline.py
cluster_name: voltray
max_workers: 12
idle_timeout_minutes: 5

provider:
  type: gcp
  region: us-central1
  availability_zone: us-central1-a
  project_id: your-project

auth:
  ssh_user: ubuntu

# Every node must have the same Python and Ray.
docker:
  image: rayproject/ray:2.61.0-py312
  container_name: voltray
  run_options: ["--ulimit nofile=65536:65536"]

head_node_type: head
available_node_types:
  head:
    # The head runs the supervisor, and no actors.
    resources: {CPU: 0}
    node_config:
      machineType: n2-standard-4
      disks:
        - boot: true
          autoDelete: true
          type: PERSISTENT
          initializeParams:
            diskSizeGb: 100
            sourceImage: projects/deeplearning-platform-release/global/images/family/common-cpu
  cpu:
    min_workers: 1
    max_workers: 10
    resources: {CPU: 8}
    node_config:
      machineType: n2-standard-8
      disks:
        - boot: true
          autoDelete: true
          type: PERSISTENT
          initializeParams:
            diskSizeGb: 100
            sourceImage: projects/deeplearning-platform-release/global/images/family/common-cpu
  gpu:
    min_workers: 0
    max_workers: 2
    resources: {CPU: 4, GPU: 1}
    docker:
      worker_image: rayproject/ray:2.61.0-py312-gpu
    worker_setup_commands:
      - pip install "$(ls ~/voltray-wheel/voltray-*.whl)[cluster,onnx-gpu]"
    node_config:
      machineType: g2-standard-4
      disks:
        - boot: true
          autoDelete: true
          type: PERSISTENT
          initializeParams:
            diskSizeGb: 100
            sourceImage: projects/deeplearning-platform-release/global/images/family/common-gpu
      scheduling: [{onHostMaintenance: TERMINATE}]
      metadata:
        items: [{key: install-nvidia-driver, value: "True"}]

file_mounts:
  ~/voltray-wheel: dist

setup_commands: []
head_setup_commands:
  - pip install "$(ls ~/voltray-wheel/voltray-*.whl)[cluster,onnx]" google-api-python-client
worker_setup_commands:
  - pip install "$(ls ~/voltray-wheel/voltray-*.whl)[cluster,onnx]"

head_start_ray_commands:
  - ray stop
  # Without RAY_JOB_STOP_WAIT_TIME_S, `ray job stop` would allow only 3 s for draining.
  - >-
    RAY_JOB_STOP_WAIT_TIME_S=45 ray start --head --port=6379 --disable-usage-stats
    --autoscaling-config=~/ray_bootstrap_config.yaml
worker_start_ray_commands:
  - ray stop
  - RAY_JOB_STOP_WAIT_TIME_S=45 ray start --address=$RAY_HEAD_IP:6379
