{{- $pipeline := .Values.streaming.pipeline }}
apiVersion: v1
kind: ConfigMap
metadata:
  name: {{ include "voltray.name" . }}
  labels: {{- include "voltray.labels" . | nindent 4 }}
data:
  voltray-driver.py: {{ .Files.Get "files/driver.py" | toJson }}
  voltray-driver.json: {{ printf `{"port": %d, "arguments": %s}` (int .Values.monitoring.port) (include "voltray.arguments" .) | toJson }}
  configuration.yaml: {{ include "voltray.document" $pipeline.configuration | toJson }}
  {{- range $name, $text := .Values.streaming.files }}
  {{- if has $name (list "configuration.yaml" "voltray-driver.py" "voltray-driver.json") }}
  {{- fail (printf "streaming.files cannot hold %s, which the chart writes" $name) }}
  {{- end }}
  {{ toJson $name }}: {{ toJson $text }}
  {{- end }}
{{- if $pipeline.configurationSecure }}
{{- if $pipeline.existingSecret }}
{{- fail "give streaming.pipeline.configurationSecure or existingSecret, not both" }}
{{- end }}
---
apiVersion: v1
kind: Secret
metadata:
  name: {{ include "voltray.name" . }}
  labels: {{- include "voltray.labels" . | nindent 4 }}
data:
  configurationSecure.yaml: {{ include "voltray.document" $pipeline.configurationSecure | b64enc }}
{{- end }}
