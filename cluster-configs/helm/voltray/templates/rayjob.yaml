{{- $pipeline := .Values.streaming.pipeline }}
{{- $secret := $pipeline.existingSecret | default (ternary "" (include "voltray.name" .) (empty $pipeline.configurationSecure)) }}
{{- $scaling := .Values.autoscaling }}
apiVersion: ray.io/v1
kind: RayJob
metadata:
  name: {{ include "voltray.name" . }}
  labels: {{- include "voltray.labels" . | nindent 4 }}
spec:
  entrypoint: python /etc/voltray/voltray-driver.py run
  backoffLimit: {{ int .Values.streaming.restarts }}
  shutdownAfterJobFinishes: true
  ttlSecondsAfterFinished: 300
  rayClusterSpec:
    rayVersion: 2.61.0
    authOptions: {mode: token}
    enableInTreeAutoscaling: {{ $scaling.enabled }}
    {{- if $scaling.enabled }}
    autoscalerOptions: {version: v2}
    {{- end }}
    headGroupSpec:
      # The head runs the supervisor, and no actors.
      rayStartParams: {num-cpus: "0"}
      template:
        metadata:
          labels: {{- include "voltray.labels" . | nindent 12 }}
          annotations:
            prometheus.io/scrape: "true"
            prometheus.io/port: {{ int .Values.monitoring.port | quote }}
        spec:
          {{- include "voltray.pod" . | nindent 10 }}
          containers:
            - {{- include "voltray.container" (list . .Values.image.tag .Values.head.resources) | nindent 14 }}
              ports:
                - {name: gcs-server, containerPort: 6379}
                - {name: dashboard, containerPort: 8265}
                - {name: voltray, containerPort: {{ int .Values.monitoring.port }}}
              # /readyz cannot be this pod's readiness probe: KubeRay submits the job only once the pod is ready,
              # and the workers reach the head through a Service.
              livenessProbe:
                exec:
                  command: [python, /etc/voltray/voltray-driver.py, alive]
                periodSeconds: 15
                timeoutSeconds: 15
                failureThreshold: 4
              lifecycle:
                preStop:
                  exec:
                    command: [python, /etc/voltray/voltray-driver.py, drain]
              volumeMounts:
                - {name: pipeline, mountPath: /etc/voltray, readOnly: true}
                {{- if $secret }}
                - {name: secure, mountPath: /etc/voltray-secure, readOnly: true}
                {{- end }}
          volumes:
            - name: pipeline
              configMap: {name: {{ include "voltray.name" . }}}
            {{- if $secret }}
            - name: secure
              secret: {secretName: {{ $secret | quote }}}
            {{- end }}
    workerGroupSpecs:
      - groupName: cpu
        replicas: {{ ternary $scaling.minReplicas .Values.replicaCount $scaling.enabled | int }}
        minReplicas: {{ ternary $scaling.minReplicas .Values.replicaCount $scaling.enabled | int }}
        maxReplicas: {{ ternary $scaling.maxReplicas .Values.replicaCount $scaling.enabled | int }}
        rayStartParams: {}
        template:
          spec:
            {{- include "voltray.pod" . | nindent 12 }}
            nodeSelector: {{ toJson .Values.nodeSelector }}
            tolerations: {{ toJson .Values.tolerations }}
            containers:
              - {{- include "voltray.container" (list . .Values.image.tag .Values.resources) | nindent 16 }}
      - groupName: gpu
        replicas: {{ int .Values.gpu.replicaCount }}
        minReplicas: {{ int .Values.gpu.replicaCount }}
        maxReplicas: {{ max .Values.gpu.replicaCount (ternary .Values.gpu.maxReplicas 0 $scaling.enabled) }}
        rayStartParams: {}
        template:
          spec:
            {{- include "voltray.pod" . | nindent 12 }}
            nodeSelector: {{ toJson .Values.gpu.nodeSelector }}
            tolerations: {{ toJson .Values.gpu.tolerations }}
            containers:
              - {{- include "voltray.container" (list . (.Values.gpu.tag | default (printf "%v-gpu" .Values.image.tag)) .Values.gpu.resources) | nindent 16 }}
