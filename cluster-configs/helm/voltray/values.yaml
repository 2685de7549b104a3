streaming:
  pipeline:
    # What `voltray run` takes: module.Class, module:name, or a Python or YAML file among `files` or in the image.
    className: ""
    # Settings, or the text of a YAML file.
    configuration: {}
    # The same, kept in a Secret that only the head mounts.
    configurationSecure: {}
    # In place of configurationSecure: a Secret of your own, with the key configurationSecure.yaml.
    existingSecret: ""
  # The pipeline's code by file name, up to 1 MiB in all: --set-file 'streaming.files.orders\.py=orders.py'
  files: {}
  # Each becomes a --system-property.
  javaProperties: {}
  # The most source actors; by default four for each CPU.
  parallelism: null
  # Follow the load from this many source actors up. It is 1 with autoscaling.
  minParallelism: null
  stopTimeoutSeconds: 30
  # How often the job starts again, on a new cluster, after it has failed or lost its head.
  restarts: 100

# Build it with cluster-configs/Dockerfile, and push it to your registry.
image:
  repository: voltray
  tag: 0.1.0
  pullPolicy: IfNotPresent
imagePullSecrets: []
serviceAccountName: ""
# For every pod.
env: []

head:
  resources:
    requests: {cpu: 1, memory: 3Gi}
    limits: {memory: 3Gi}

# The CPU workers. Ray takes their number of cores from the limit.
replicaCount: 1
resources:
  limits: {cpu: 4, memory: 8Gi}
nodeSelector: {}
tolerations: []

autoscaling:
  enabled: false
  minReplicas: 1
  maxReplicas: 10

gpu:
  # With autoscaling, up to maxReplicas start when a stage asks for GPUs.
  replicaCount: 0
  maxReplicas: 2
  # By default the image's tag with "-gpu" added.
  tag: ""
  resources:
    limits: {cpu: 4, memory: 16Gi, nvidia.com/gpu: 1}
  nodeSelector: {}
  tolerations:
    - {key: nvidia.com/gpu, operator: Exists, effect: NoSchedule}

monitoring:
  # /metrics, /healthz, /readyz and the live view, on the head pod.
  port: 11781
