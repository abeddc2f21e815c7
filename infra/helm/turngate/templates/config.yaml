{{- $own := dict "root" . "role" "config" -}}
apiVersion: v1
kind: ConfigMap
metadata:
  name: {{ include "turngate.name" $own }}
  labels:
    {{- include "turngate.labels" $own | nindent 4 }}
data:
  turngate.toml: {{ .Values.config | toJson }}
