apiVersion: v2
name: voltray
description: Runs one voltray pipeline as a KubeRay RayJob
type: application
version: 0.1.0
appVersion: 0.1.0
