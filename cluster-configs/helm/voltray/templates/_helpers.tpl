{{/* KubeRay ignores changes to a running RayJob, so new values make a new one, and Helm deletes the old. */}}
{{- define "voltray.name" -}}
{{ .Release.Name | trunc 36 | trimSuffix "-" }}-{{ list .Chart.Version .Values | toJson | sha256sum | trunc 8 }}
{{- end }}

{{- define "voltray.labels" -}}
app.kubernetes.io/name: voltray
app.kubernetes.io/instance: {{ .Release.Name | quote }}
{{- end }}

{{/* Settings, or a file's text as it is. */}}
{{- define "voltray.document" -}}
{{- if kindIs "string" . }}{{ . }}{{ else }}{{ . | default dict | toYaml }}{{ end }}
{{- end }}

{{- define "voltray.stopSeconds" -}}
{{ add .Values.streaming.stopTimeoutSeconds 15 }}
{{- end }}

{{- define "voltray.pod" -}}
terminationGracePeriodSeconds: {{ add .Values.streaming.stopTimeoutSeconds 30 }}
{{- with .Values.serviceAccountName }}
serviceAccountName: {{ . | quote }}
{{- end }}
{{- with .Values.imagePullSecrets }}
imagePullSecrets: {{ toJson . }}
{{- end }}
{{- end }}

{{/* Takes the root, a tag and resources. */}}
{{- define "voltray.container" -}}
{{- $root := index . 0 -}}
name: ray
image: {{ printf "%s:%v" $root.Values.image.repository (index . 1) | quote }}
imagePullPolicy: {{ $root.Values.image.pullPolicy | quote }}
resources: {{ index . 2 | toJson }}
env:
  - {name: RAY_USAGE_STATS_ENABLED, value: "0"}
  - {name: RAY_JOB_STOP_WAIT_TIME_S, value: {{ include "voltray.stopSeconds" $root | quote }}}
  {{- range $root.Values.env }}
  - {{ toJson . }}
  {{- end }}
{{- end }}

{{- define "voltray.arguments" -}}
{{- $streaming := .Values.streaming }}
{{- $words := list "--config=configuration.yaml" "--metrics-host=0.0.0.0" (printf "--metrics-port=%d" (int .Values.monitoring.port)) }}
{{- $words = append $words (printf "--stop-timeout=%ds" (int $streaming.stopTimeoutSeconds)) }}
{{- if or $streaming.pipeline.configurationSecure $streaming.pipeline.existingSecret }}
{{- $words = append $words "--config-secure=/etc/voltray-secure/configurationSecure.yaml" }}
{{- end }}
{{- with $streaming.parallelism }}
{{- $words = append $words (printf "--parallelism=%d" (int .)) }}
{{- end }}
{{- with $streaming.minParallelism | default (ternary 1 0 .Values.autoscaling.enabled) }}
{{- $words = append $words (printf "--min-parallelism=%d" (int .)) }}
{{- end }}
{{- range $key, $value := $streaming.javaProperties }}
{{- $words = append $words (printf "--system-property=%s=%s" $key (kindIs "string" $value | ternary $value (toJson $value))) }}
{{- end }}
{{- concat $words (list "--" (required "set streaming.pipeline.className to the pipeline to run" $streaming.pipeline.className)) | toJson }}
{{- end }}
