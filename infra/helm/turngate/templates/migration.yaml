{{- $own := dict "root" . "role" "migrate" -}}
# It runs while the last release still serves, and no pod is replaced unless it succeeds.
# It also checks the configuration.
apiVersion: batch/v1
kind: Job
metadata:
  name: {{ include "turngate.name" $own }}
  labels:
    {{- include "turngate.labels" $own | nindent 4 }}
  annotations:
    helm.sh/hook: pre-install,pre-upgrade
    helm.sh/hook-delete-policy: before-hook-creation,hook-succeeded
spec:
  backoffLimit: 2
  template:
    metadata:
      labels:
        {{- include "turngate.labels" $own | nindent 8 }}
      annotations:
        {{- include "turngate.configAnnotation" $own | nindent 8 }}
    spec:
      {{- include "turngate.pod" $own | nindent 6 }}
      restartPolicy: Never
      nodeSelector: {{ toJson .Values.api.nodeSelector }}
      tolerations: {{ toJson .Values.api.tolerations }}
      {{- include "turngate.volumes" $own | nindent 6 }}
      containers:
        - name: migrate
          {{- include "turngate.image" $own | nindent 10 }}
          args: [migrate{{ if .Values.migration.createBucket }}, --create-bucket{{ end }}]
          {{- include "turngate.env" (set $own "own" dict) | nindent 10 }}
          {{- include "turngate.volumeMounts" $own | nindent 10 }}
          resources: {{ toJson .Values.migration.resources }}
          securityContext:
            {{- include "turngate.containerSecurity" $own | nindent 12 }}
