# Machines that you already have. Each needs SSH, rsync, and the same Python 3.11 or later, to the patch.
# From the root of the checkout:
#   python -m build --wheel && ray up cluster-configs/own-machines.yaml
#   ray submit cluster-configs/own-machines.yaml pipeline.py
cluster_name: voltray

provider:
  type: local
  head_ip: 192.0.2.10
  # Ray's launcher has no node types for fixed machines. Each node declares the GPUs that it finds.
  worker_ips:
    # CPU workers
    - 192.0.2.11
    - 192.0.2.12
    # GPU workers
    - 192.0.2.21

auth:
  ssh_user: ubuntu
  ssh_private_key: ~/.ssh/id_ed25519

file_mounts:
  ~/voltray-wheel: dist

setup_commands:
  - python3 -m venv ~/voltray-env
  # First in the file, since ~/.bashrc often returns early.
  - touch ~/.bashrc; grep -q voltray-env ~/.bashrc || sed -i '1i export PATH=~/voltray-env/bin:$PATH' ~/.bashrc
  - >-
    models=$(command -v nvidia-smi > /dev/null && echo onnx-gpu || echo onnx);
    ~/voltray-env/bin/pip install "$(ls ~/voltray-wheel/voltray-*.whl)[cluster,$models]"

head_start_ray_commands:
  - ray stop
  # Without RAY_JOB_STOP_WAIT_TIME_S, `ray job stop` would allow only 3 s for draining.
  - >-
    RAY_JOB_STOP_WAIT_TIME_S=45 ray start --head --port=6379 --disable-usage-stats
    --autoscaling-config=~/ray_bootstrap_config.yaml
worker_start_ray_commands:
  - ray stop
  - RAY_JOB_STOP_WAIT_TIME_S=45 ray start --address=$RAY_HEAD_IP:6379
