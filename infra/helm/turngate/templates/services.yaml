{{- $own := dict "root" . "role" "api" -}}
{{- /* The second has no address of its own, so that a gRPC client finds every pod and spreads its calls. */ -}}
{{- range $suffix := list "" "-pods" }}
---
apiVersion: v1
kind: Service
metadata:
  name: {{ include "turngate.name" $own }}{{ $suffix }}
  labels:
    {{- include "turngate.labels" $own | nindent 4 }}
spec:
  {{- if $suffix }}
  clusterIP: None
  {{- end }}
  selector:
    {{- include "turngate.selector" $own | nindent 4 }}
  ports:
    - { name: grpc, port: 7470, targetPort: grpc }
    {{- if $.Values.api.http }}
    - { name: http, port: 7480, targetPort: http }
    {{- end }}
{{- end }}
