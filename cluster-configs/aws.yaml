# AWS. It needs boto3 and your credentials, and a network from which Kafka and VoltDB can be reached. The GPU group needs an
# ImageId with Docker and an NVIDIA driver for CUDA 13. From the root of the checkout:
#   python -m build --wheel && ray up cluster-configs/aws.yaml
#   ray submit cluster-configs/aws.yaml pipeline.py
cluster_name: voltray
max_workers: 12
idle_timeout_minutes: 5

provider:
  type: aws
  region: us-west-2
  availability_zone: us-west-2a
  cache_stopped_nodes: false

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
      InstanceType: m6i.xlarge
      BlockDeviceMappings: [{DeviceName: /dev/sda1, Ebs: {VolumeSize: 256}}]
  cpu:
    min_workers: 1
    max_workers: 10
    resources: {CPU: 8}
    node_config:
      InstanceType: c6i.2xlarge
      BlockDeviceMappings: [{DeviceName: /dev/sda1, Ebs: {VolumeSize: 256}}]
  gpu:
    min_workers: 0
    max_workers: 2
    resources: {CPU: 4, GPU: 1}
    docker:
      worker_image: rayproject/ray:2.61.0-py312-gpu
    worker_setup_commands:
      - pip install "$(ls ~/voltray-wheel/voltray-*.whl)[cluster,onnx-gpu]"
    node_config:
      InstanceType: g6.xlarge
      BlockDeviceMappings: [{DeviceName: /dev/sda1, Ebs: {VolumeSize: 256}}]

file_mounts:
  ~/voltray-wheel: dist

setup_commands: []
head_setup_commands:
  - pip install "$(ls ~/voltray-wheel/voltray-*.whl)[cluster,onnx]" boto3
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
