# The image for the Helm chart. From the root of the checkout:
#   python -m build --wheel
#   docker build -f cluster-configs/Dockerfile -t voltray:0.1.0 dist
#   docker build -f cluster-configs/Dockerfile -t voltray:0.1.0-gpu --build-arg EXTRAS=cluster,onnx-gpu dist
# Every node must have the same Python, to the patch, so build both at one time.
FROM python:3.12-slim

# KubeRay's own probes call wget.
RUN apt-get update && apt-get install --yes --no-install-recommends wget && rm -rf /var/lib/apt/lists/*

ARG EXTRAS=cluster,onnx
COPY voltray-*.whl /tmp/
RUN pip install --no-cache-dir "$(ls /tmp/voltray-*.whl)[$EXTRAS]" && rm /tmp/voltray-*.whl

RUN useradd --create-home --uid 1000 voltray
USER 1000
WORKDIR /home/voltray
ENV RAY_USAGE_STATS_ENABLED=0 RAY_JOB_STOP_WAIT_TIME_S=45
CMD ["voltray", "--help"]
