"""Checks rendered RayJobs against KubeRay's definition of that resource, unknown fields included.

kubectl get crd rayjobs.ray.io -o yaml > rayjobs.yaml
helm template x cluster-configs/helm/voltray -f values.yaml | python cluster-configs/helm/validate.py rayjobs.yaml
"""

import sys
from pathlib import Path

import jsonschema
import yaml


def closed(schema):
    """Kubernetes drops unknown fields without a word, so here they are errors."""
    for inner in [*schema.get("properties", {}).values(), schema.get("items"), schema.get("additionalProperties")]:
        if isinstance(inner, dict):
            closed(inner)
    if "properties" in schema and not schema.get("x-kubernetes-preserve-unknown-fields"):
        schema.setdefault("additionalProperties", False)
    return schema


def main():
    versions = yaml.safe_load(Path(sys.argv[1]).read_text())["spec"]["versions"]
    schemas = {f"ray.io/{version['name']}": version["schema"]["openAPIV3Schema"] for version in versions}
    jobs = [document for document in yaml.safe_load_all(sys.stdin) if document and document["kind"] == "RayJob"]
    problems = [
        f"{error.json_path}: {error.message}"
        for job in jobs
        for error in jsonschema.Draft4Validator(closed(schemas[job["apiVersion"]])).iter_errors(job)
    ]
    if problems or not jobs:
        sys.exit("\n".join(problems) or "there is no RayJob on standard input")
    print(f"{len(jobs)} RayJob valid")


if __name__ == "__main__":
    main()
